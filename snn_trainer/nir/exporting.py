"""From any network to a NIR graph."""

import io
import os
from dataclasses import replace
from typing import Any

from ..errors import InputError, one_of, require, warn
from ..files import atomic
from ..networks import Driver, driver_for
from ..networks.mode import Mode
from .circuits import model_of
from .targets import TARGETS, UnsuitedError
from .writing import graph_of


def to_nir(
    net: Any, path: str | os.PathLike[str] | None = None, *, for_euler: bool = False, target: str | None = None
) -> Any:
    """The network as a ``nir.NIRGraph``, which is also written to ``path`` if that is given.

    Times are in seconds. NIR has no field for the integrator or the kind of reset, so they go into the metadata, where
    ``from_nir`` finds them. Dropout and noise act only in training, and are left out.

    Args:
        net: a ``Stack`` or a ``Network``. For a BrainPy network of your own, give its ``Trainer``.
        path: where to write the file.
        for_euler: lengthens each time constant to ``dt / (1 - exp(-dt / tau))``, so that a tool that steps by Euler's
            method at ``net.dt`` gets exactly the decays that were trained. Such a file suits that ``dt`` alone.
        target: "snntorch", "sinabs" or "norse". The graph is then written for that tool's own importer, which gives
            our outputs for it. A network that it would run otherwise is refused, with the reason.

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
    driver = net.driver if isinstance(getattr(net, "driver", None), Driver) else driver_for(net)
    circuit = driver.circuit(Mode())
    model = model_of(circuit, driver)
    if target is not None:
        try:
            model = TARGETS[target](model)
        except UnsuitedError as error:
            raise InputError(f"{target} would not run this network correctly. {error}.") from None
    elif for_euler:
        model = replace(model, neurons=[neurons.for_euler(model.dt) for neurons in model.neurons])

    graph, node_of = graph_of(model, circuit.dtype, target)
    subtracting = [node_of[neurons.name] for neurons in model.neurons if neurons.reset not in (None, "zero")]
    if subtracting and target is None:
        warn(
            f"NIR has no reset by subtraction, which {', '.join(subtracting)} use. from_nir will find it in the "
            "metadata, but other tools must be told."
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
