"""From any network to a NIR graph."""

import io
import os
from dataclasses import replace
from typing import Any

from ...errors import InputError, inform, one_of, require
from ...files import atomic
from ...model.drivers import exported
from .circuits import model_of
from .omissions import omissions
from .targets import TARGETS, UnsuitedError
from .writing import graph_of


def to_nir(
    net: object,
    path: str | os.PathLike[str] | None = None,
    *,
    for_euler: bool = False,
    target: str | None = None,
    reader_is_told: bool = False,
) -> Any:
    """The network as a ``nir.NIRGraph``, which is also written to ``path`` if that is given.

    Times are in seconds. Dropout and noise act only in training, and are left out. A network that NIR's nodes and
    edges do not describe in full is refused, unless ``reader_is_told``.

    Args:
        net: a ``Stack`` or a ``Network``. For a BrainPy network of your own, give its ``Trainer``.
        path: where to write the file.
        for_euler: lengthens each time constant to ``dt / (1 - exp(-dt / tau))``, so that a tool that steps by Euler's
            method at ``net.dt`` gets exactly the decays that were trained. Such a file suits that ``dt`` alone.
        target: "snntorch", "sinabs" or "norse". The graph is then written for that tool's own importer, which gives
            our outputs for it. A network that it would run otherwise is refused, with the reason.
        reader_is_told: says that whatever reads the graph will be told what NIR has no field for: a reset by
            subtraction, the order of steps in a loop that is entered at several places, and how a time constant below
            ``dt`` is stepped. These go into the metadata, which ``from_nir`` reads and other tools do not.

    Example:
        >>> import snn_trainer as st
        >>> net = st.Stack(st.Spiking(4, 8, st.LIF(tau=10.0)), st.Readout(8, 2))
        >>> graph = st.to_nir(net, "net.nir")
        >>> [type(node).__name__ for node in graph.nodes.values()]
        ['Input', 'Affine', 'LIF', 'Affine', 'LI', 'Output']
        >>> float(graph.nodes["neurons0"].tau[0])
        0.01
    """
    require("nir", "nir")
    if target is not None:
        target = str(target).lower()
        one_of("target", target, TARGETS)
        if for_euler:
            raise InputError(f"Give target or for_euler, not both: target={target!r} sets the time constants itself.")
        if reader_is_told:
            raise InputError(f"Give target or reader_is_told, not both: a file for {target} leaves nothing to tell.")
    circuit, driver = exported(net)
    for own in driver.interventions:
        if not own.is_lesion and own.target not in driver.populations:
            raise InputError(
                f"NIR cannot add to the state {own.target!r} at each step. Stimulate the population instead, which "
                "becomes a bias, or export the network as C++."
            )
    model = model_of(circuit, driver)
    if target is not None:
        try:
            model = TARGETS[target](model)
        except UnsuitedError as error:
            raise InputError(f"{target} would not run this network correctly. {error}.") from None
    elif for_euler:
        model = replace(model, neurons=[neurons.for_euler(model.dt) for neurons in model.neurons])

    graph = graph_of(model, circuit.dtype, target)
    if for_euler:
        graph.metadata["euler_dt"] = model.dt
    omitted = " ".join(omissions(model, for_euler)) if target is None else ""
    if reader_is_told:
        inform(f"Tell the reader: {omitted}" if omitted else "The graph says it all: there is nothing to tell.")
    elif omitted:
        raise InputError(
            f"Other tools would run this graph as another network. {omitted} If the reader will be told so, or is "
            "from_nir, which finds it in the metadata, give reader_is_told=True (--reader-is-told). Otherwise give a "
            "target (--target) that suits the network, or export it as C++."
        )
    if path is not None:
        _write(graph, path, without_resets=target is not None)
    return graph


def _write(graph: Any, path: str | os.PathLike[str], without_resets: bool) -> None:
    """Sinabs installs nir 1.0.4, which fails on ``v_reset``. Later versions read its absence as 0."""
    contents = io.BytesIO()  # In memory first: HDF5 crashes the process when a write to disk fails.
    require("nir", "nir").write(contents, graph)
    if without_resets:
        with require("h5py", "nir").File(contents, "r+") as file:
            for node in file["node/nodes"].values():
                node.pop("v_reset", None)
    with atomic(path) as scratch:
        scratch.write_bytes(contents.getvalue())
