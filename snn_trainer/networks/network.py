"""Named populations, and projections between them in any graph."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import brainpy.math as bm
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ..backends.pieces import piece_numbers
from ..backends.select import BACKENDS, Backend, select
from ..backends.simulate import simulate
from ..batch import as_floats
from ..cells.protocol import driven_ports
from ..circuit import geometry
from ..circuit.core import INPUT, Span
from ..circuit.geometry import Sides
from ..errors import InputError, one_of, positive, whole_number
from ..process import platform, prepare_thread
from . import table
from .graph import Edge, Graph
from .mode import Mode
from .part import FixedDict, FixedList, Part, naming
from .population import Population
from .projection import Projection
from .scaling import ScaleAndShift, Scaling

USUAL_SHARE = 0.02
"""Of the steps, on which a calibrated population fires."""


class Network(Part):
    """Populations that step in the order given, and projections between them: feedback, skips, delays and all.

    Args:
        inputs: the number of input channels, which may be 0, or (channels, height, width), or (channels, length).
        populations: by name. "input" stands for the network's input.
        projections: a list of ``Projection``.
        outputs: the population whose output is the network's, or several, which then stand side by side. A
            network that is only simulated needs none.
        dt: the step in ms. Data with another step is refused.
        seed: of the initial weights and cell parameters. Biases start at 0.
        backend: "native" (generated, fused kernels), "loop" (plain JAX), or "auto": native where it can be built.
            It changes the speed only.
        calibrate: the share of steps on which each spiking population should fire at the start. The Trainer scales the
            gains of the projections into it to reach that on the training data. True means 0.02; False leaves them.
        dtype: "float32", whatever JAX's default is, or "float64", which needs ``jax_enable_x64`` and runs on "loop".
            Given values pass through float32, so assign exact float64 weights afterwards.
        input_scaling, output_scaling: (scale, shift), each one number or one a channel. ``x * scale + shift`` is the
            first thing done to the inputs, or the last to the outputs. It is saved with the network, and not trained.

    >>> import snn_trainer as st
    >>> st.Network(
    ...     inputs=4,
    ...     populations={"cortex": st.Population(10, st.LIF()), "choice": st.Population(2, st.Leaky())},
    ...     projections=[
    ...         st.Projection("input", "cortex"),
    ...         st.Projection("cortex", "cortex", delay=3.0),
    ...         st.Projection("cortex", "choice"),
    ...     ],
    ...     outputs="choice",
    ... )
    Network of 4 inputs, dt=1 ms, 184 trained parameters
    <BLANKLINE>
    population  size  cell   trained  notes
    cortex      10    LIF    20
    choice      2     Leaky  4        output
    <BLANKLINE>
    projection        weights  delay  trained  notes
    input -> cortex   4 x 10          40
    cortex -> cortex  10 x 10  3 ms   100
    cortex -> choice  10 x 2          20
    """

    populations: Mapping[str, Population]
    projections: Sequence[Projection]
    calibrate: float
    _is_calibrated = _is_reserved = False
    requested_backend: str
    input_scaling: Scaling | None = None
    output_scaling: Scaling | None = None

    def __init__(
        self,
        inputs: Sides,
        populations: Mapping[str, Population],
        projections: Sequence[Projection],
        outputs: str | Sequence[str] = (),
        *,
        dt: float = 1.0,
        seed: int = 0,
        backend: str = "auto",
        calibrate: bool | float = True,
        dtype: DTypeLike = "float32",
        input_scaling: ScaleAndShift | None = None,
        output_scaling: ScaleAndShift | None = None,
    ) -> None:
        super().__init__()
        _check_parts(populations, projections)
        names: tuple[Any, ...] = tuple(outputs) if isinstance(outputs, list | tuple) else (outputs,)
        edges = tuple(_edge(projection, populations) for projection in projections)
        takes_nothing = np.shape(inputs) in ((), (1,)) and np.asarray(inputs).dtype.kind == "i" and not np.any(inputs)
        shape = (0,) if takes_nothing else geometry.checked_shape("inputs", inputs)
        graph = Graph(shape, dict(populations), edges, names, (), checked_dtype(dtype), len(populations))
        _check_outputs(graph)
        for edge in edges:
            with naming(repr(edge.projection)):
                edge.projection.attach(graph.shape(edge.source, edge.via), graph.shape(edge.target))
        self.populations = FixedDict(populations)
        self.projections = FixedList(projections)
        self._assemble(graph, dt, seed, backend, calibrate, input_scaling, output_scaling)

    @property
    def dt(self) -> float:
        """The step, in ms."""
        return self._dt

    @property
    def backend(self) -> str:
        """The back end in use, "native" or "loop". Asking compiles the kernels if they are not cached."""
        return self.selected_backend().name

    @backend.setter
    def backend(self, name: str) -> None:
        one_of("backend", name, BACKENDS)
        self._set(requested_backend=name)

    @property
    def inputs(self) -> geometry.Shape:
        """The shape of one step's input: (F,), (channels, length), or (channels, height, width)."""
        return self._graph.inputs

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of the populations that stand side by side in the outputs."""
        return self._graph.outputs

    @property
    def graph(self) -> Graph:
        return self._graph

    @property
    def is_rewritten(self) -> bool:
        """Whether a subclass has changed what happens in a step, so that the network must be run through ``update``."""
        return bool(self.overrides() & {"update", "__call__"}) or self._graph.is_rewritten

    def run(self, xs: ArrayLike, lengths: ArrayLike | None = None) -> jax.Array:
        """(T, B, outputs) for whole sequences (T, B, inputs), from rest. Outputs past ``lengths`` are zero.

        >>> import snn_trainer as st
        >>> net = st.Stack(st.Readout(1, 1, tau=1 / math.log(2), weights=[[8.0]]), backend="loop")
        >>> net.run(np.ones((4, 1, 1)), lengths=[3]).ravel().round().tolist()
        [4.0, 6.0, 7.0, 0.0]
        """
        prepare_thread()
        if self._is_reserved:
            raise InputError(
                "In a hook, net.run would leave out the Trainer's noise, dropout and lesions. Call "
                "super().forward(batch), or super().forward(batch.with_inputs(x)) for other inputs."
            )
        self.check_outputs()
        inputs = bm.as_jax(xs)
        if inputs.shape[2:] == self.inputs:
            inputs = inputs.reshape(*inputs.shape[:2], math.prod(self.inputs))
        self.check_inputs(inputs.shape)
        steps, trials, _ = inputs.shape
        ends = jnp.full(trials, steps) if lengths is None else jnp.asarray(bm.as_jax(lengths))
        if ends.shape != (trials,):
            raise InputError(f"Inputs of shape {inputs.shape} need lengths of shape ({trials},), not {ends.shape}.")
        span = Span(0, steps, ends.astype(jnp.int32), jnp.arange(trials, dtype=jnp.uint32))
        if self.is_rewritten:
            return self._run_by_steps(inputs, span)
        circuit = self._graph.circuit(Mode())
        return simulate(select(self.requested_backend, circuit), circuit, inputs, span).outputs

    def update(self, x: jax.Array) -> jax.Array:
        """One step, from (B, inputs) to (B, outputs), for use inside any BrainPy network."""
        outputs = self._step(x if self.input_scaling is None else self.input_scaling(x))
        return outputs if self.output_scaling is None else self.output_scaling(outputs)

    def prune(self, share: float) -> None:
        """Mask each trained projection's smallest weights, until this share of them is masked for good.

        >>> import snn_trainer as st
        >>> net = st.Stack(st.Readout(1, 4, weights=[[3.0, -1.0, 2.0, -4.0]]))
        >>> net.prune(0.5)
        >>> net.layers[0].weights.tolist()
        [[3.0, 0.0, 0.0, -4.0]]
        """
        for projection in self.projections:
            if projection.trained:
                projection.prune(share)

    def round_delays(self) -> None:
        """Set each learned delay to the nearest whole step, as hardware and NIR need.

        >>> import snn_trainer as st
        >>> net = st.Stack(st.Readout(2, 1, delay=st.Parameter([2.9, 3.1], bounds=(0.0, 8.0))), dt=2.0)
        >>> net.round_delays()
        >>> net.layers[0].delay.tolist()
        [2.0, 4.0]
        """
        for projection in self.projections:
            projection.round_delays()

    def redraw(self, seed: int) -> None:
        """Draw again all that is still as it was drawn, but for the wiring, as a network with this seed does."""
        self.__dict__["seed"] = seed  # Past _set, which would count an edit and cost a compile.
        for index, (name, population) in enumerate(self._graph.populations.items()):
            incoming = [edge.projection for edge in self._graph.incoming(name)]
            population.draw(np.random.default_rng([seed, index]), incoming)

    def check_outputs(self) -> None:
        if not self.outputs:
            raise InputError(
                "This Network has no outputs, so it can only be given to st.simulate. Name some: outputs=."
            )

    def check_inputs(self, shape: tuple[int, ...]) -> None:
        if shape[2:] != (math.prod(self.inputs),):
            raise InputError(f"The network takes inputs of shape (T, B, {math.prod(self.inputs)}), not {shape}.")

    def selected_backend(self) -> Backend:
        requested = "loop" if self.is_rewritten else self.requested_backend
        circuit = partial(self._graph.circuit, Mode())
        # A GPU's kernels are checked with the cells' real constants.
        return select(requested, jax.eval_shape(circuit) if platform() == "cpu" else circuit())

    def mark_calibrated(self, is_calibrated: bool = True) -> None:
        """Say that the gains are final, because they were calibrated, trained or loaded."""
        self._is_calibrated = is_calibrated

    def needs_calibration(self) -> bool:
        return bool(self.calibrate) and not self._is_calibrated

    def reserve(self, is_reserved: bool) -> None:
        """While a Trainer's hooks run, the network is that Trainer's to run."""
        self._is_reserved = is_reserved

    def adopt_dt(self, dt: float) -> None:
        if not math.isclose(dt, self._dt, rel_tol=1e-6):
            raise InputError(
                f"The network runs at dt={dt:g} ms, but the {type(self).__name__} in it was built with "
                f"dt={self._dt:g} ms. Build that with dt={dt:g}."
            )

    def __repr__(self) -> str:
        return table.of(type(self).__name__, self._graph, self._dt)

    def _run_by_steps(self, inputs: jax.Array, span: Span) -> jax.Array:
        state = {variable: variable.value for variable in self.vars().values() if variable.batch_axis is not None}
        self.reset(len(span.lengths))
        outputs = bm.for_loop(self.step_run, (span.moment().times, jnp.where(span.alive(), as_floats(inputs), 0)))
        for variable, value in state.items():
            variable.value = value
        return jnp.where(span.alive(), bm.as_jax(outputs), 0)

    def _step(self, x: jax.Array) -> jax.Array:
        sent = {name: population.last_output.value for name, population in self.populations.items()} | {INPUT: x}
        for name, population in self.populations.items():
            currents = dict.fromkeys(population.cell.ports, jnp.zeros((len(x), population.size), self._dtype))
            for edge in self._graph.incoming(name):
                signal = sent[edge.source]
                for relay in edge.via:
                    signal = relay(signal)
                currents[edge.port] += edge.projection(signal)
            sent[name] = population(*currents.values())
        return jnp.concatenate([sent[name] for name in self._graph.outputs] or [x[:, :0]], axis=-1)

    def _assemble(
        self,
        graph: Graph,
        dt: float,
        seed: int,
        backend: str,
        calibrate: bool | float,
        input_scaling: ScaleAndShift | None,
        output_scaling: ScaleAndShift | None,
    ) -> None:
        """Give the parts the network's step, type and signs, and draw all that the user has not set."""
        self._graph = graph
        self._dt = positive("dt", dt)
        self._dtype = graph.dtype
        for part in (self, *graph.parts()):
            if getattr(type(part), "run", Network.run) is not Network.run:
                raise InputError(f"{type(part).__name__} has a run of its own, which no Trainer calls. Rewrite update.")
        self.seed = whole_number("seed", seed, least=0)
        self.backend = backend
        self.output_via = graph.output_via
        self._edit("calibrate", calibrate)
        self._edit("input_scaling", input_scaling)
        self._edit("output_scaling", output_scaling)
        for index, edge in enumerate(graph.edges):
            with naming(f"From {edge.source} to {edge.target}"):
                edge.projection.wire(np.random.default_rng([self.seed, index, 1]))
                edge.projection.prepare(self._dt, graph.dtype, _signs(graph, edge))
                edge.projection.check_delay()
        _check_rules(graph)
        for index, (name, population) in enumerate(graph.populations.items()):
            with naming(name):
                population.prepare(self._dt, graph.dtype)
                incoming = [edge.projection for edge in graph.incoming(name)]
                population.draw(np.random.default_rng([self.seed, index]), incoming)
                jax.eval_shape(population.try_step)  # A faulty cell is refused now, not inside a compiled step.
        if graph.norms:  # Refuses a norm inside a loop.
            piece_numbers(jax.eval_shape(partial(graph.circuit, Mode(training=True))))
        for edge in graph.edges:
            edge.projection.place(edge.source, edge.target, edge.port, graph.lag(edge), edge.via)
        rows = [
            *((edge.source, edge.via) for edge in graph.edges),
            *zip(graph.outputs, [graph.output_via], strict=False),
        ]
        for source, via in rows:
            for place, relay in enumerate(via):
                relay.place(graph.stream(source, via[:place]))
        for name, population in graph.populations.items():
            population.place(graph.stream(name) + 1)
        self._seal()

    def _edit(self, name: str, value: Any) -> bool:
        if name == "calibrate":
            self._set_share(value)
        elif name == "input_scaling":
            self._set_scaling(name, math.prod(self._graph.inputs), value)
        elif name == "output_scaling":
            self._set_scaling(name, self._graph.output_width(), value)
        else:
            return False
        return True

    def _set_scaling(self, name: str, width: int, values: ScaleAndShift | None) -> None:
        if values is not None and getattr(self, name) is not None:
            getattr(self, name).assign(values)
            return
        changed: Any = {name: None if values is None else Scaling(name, width, self._dtype, values)}
        self._set(**changed)
        self._graph = replace(self._graph, **changed)

    def _set_share(self, value: bool | float) -> None:
        share = (USUAL_SHARE if value else 0.0) if isinstance(value, bool) else positive("calibrate", value)
        if share >= 1:
            raise InputError(f"calibrate is a share of steps, below 1, not {value}.")
        if share and self._is_calibrated:
            raise InputError("calibrate acts only on a new network. To scale this one again: trainer.calibrate().")
        self._set(calibrate=share)


def checked_dtype(dtype: DTypeLike) -> np.dtype:
    dtype = np.dtype(dtype)
    one_of("dtype", dtype.name, ("float32", "float64"))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise InputError('A float64 network needs jax.config.update("jax_enable_x64", True) first.')
    return dtype


def _check_parts(populations: Mapping[str, Population], projections: Sequence[Projection]) -> None:
    if not isinstance(populations, Mapping) or not populations:
        raise InputError(f"populations must be a dict, such as {{'motor': st.Population(64)}}, not {populations!r}.")
    if not isinstance(projections, list | tuple):
        raise InputError(f"projections must be a list of st.Projection, not {projections!r}.")
    for name, population in populations.items():
        if not isinstance(name, str) or name in ("", INPUT) or ":" in name or "->" in name:
            raise InputError(f"A population cannot be named {name!r}. Use text other than 'input', without : or ->.")
        if not isinstance(population, Population) or hasattr(population, "projections"):
            raise InputError(f"{name!r} must be a st.Population, not {population!r}. Layers belong in a Stack.")
    for projection in projections:
        if not isinstance(projection, Projection):
            raise InputError(f"projections must be a list of st.Projection, but it holds {projection!r}.")
    parts = [*populations.values(), *projections]
    for index, part in enumerate(parts):
        if part.joined or any(part is other for other in parts[:index]):
            raise InputError(f"{part!r} already has a place in a network. Make a new one for each place.")


def _edge(projection: Projection, populations: Mapping[str, Population]) -> Edge:
    with naming(repr(projection)):
        one_of("The source", projection.source, [INPUT, *populations])
        one_of("The target", projection.target, list(populations))
        ports = driven_ports(populations[projection.target].cell)
        port = ports[0] if projection.port is None else projection.port
        one_of("The port", port, ports)
    return Edge(projection, projection.source, projection.target, port, projection.via)


def _check_outputs(graph: Graph) -> None:
    if len(set(map(repr, graph.outputs))) < len(graph.outputs):
        raise InputError(f"outputs must name one population or several, each once, not {graph.outputs}.")
    if graph.inputs == (0,) and any(edge.source == INPUT for edge in graph.edges):
        raise InputError("With inputs=0 there is nothing for a projection from 'input' to carry.")
    reached = {INPUT, *(graph.populations if graph.inputs == (0,) else ())}
    while new := {edge.target for edge in graph.edges if edge.source in reached} - reached:
        reached |= new
    for name in graph.outputs:
        one_of("An output", name, list(graph.populations))
        if name not in reached:
            raise InputError(f"Nothing reaches the output {name!r}: no row of projections leads to it from 'input'.")


def _check_rules(graph: Graph) -> None:
    names = [edge.name for edge in graph.plastic]
    for edge in graph.plastic:
        with naming(repr(edge.projection)):
            graph.third_factor(edge)
            if names.count(edge.name) > 1:
                raise InputError("Plastic weights go by the names of their two ends, so only one such may join them.")


def _signs(graph: Graph, edge: Edge) -> np.ndarray | None:
    """The sign of the weights from each source neuron, or from each channel of an image."""
    source = graph.populations.get(edge.source)
    signs = None if source is None else source.signs
    shape = graph.shape(edge.source, edge.via)
    if signs is not None and len(shape) > 1:
        by_channel = signs.reshape(shape[0], -1)
        if (by_channel != by_channel[:, :1]).any():
            raise InputError("Under Dale's law, each channel that is pooled must be of one sign.")
        signs = by_channel[:, 0]
    target = graph.populations[edge.target]
    effect = target.cell.conductances.get(edge.port)
    if edge.projection.identity and effect is None and signs is not None and bool(np.all(signs == target.signs)):
        return None  # The target relays each neuron, and its own weights carry the sign.
    if effect is None:
        return signs
    opening = np.ones(1, int) if signs is None else (signs == effect).astype(int)
    if not opening.any():
        kind = "excitatory" if effect > 0 else "inhibitory"
        raise InputError(f"The port {edge.port!r} takes {kind} neurons, and {edge.source!r} has none.")
    return opening
