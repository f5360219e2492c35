"""Layers in a row, run a whole sequence at a time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import brainpy as bp
import brainpy.math as bm
import jax
import numpy as np
from jax.sharding import PartitionSpec

from ..batch import TRIAL_AXIS, SpikeList, as_floats
from ..errors import InputError, one_of, positive, whole_number
from ..kernels import chunks, loop
from ..kernels.chain import Kind, Link, Span
from ..kernels.select import BACKENDS, Backend, select
from . import context
from .base import CellLayer, whole_span
from .dropout import Dropout
from .neurons import Spiking


class Stack(bp.DynamicalSystem):
    """A network of ``Spiking``, ``Dropout`` and ``Readout`` layers, each feeding the next.

    Args:
        dt: the step in ms. Data with another step is refused.
        seed: of the initial weights and cell parameters.
        backend: "native" (generated, fused kernels), "loop" (plain JAX), or "auto": native where it can be built.
            It changes the speed only.
        calibrate: the share of steps on which each spiking layer should fire at the start. The Trainer scales each
            layer's input gain to reach it on the training data. True means 0.02; False leaves the gains at 1.
        dtype: "float32", whatever JAX's default is, or "float64", which needs ``jax_enable_x64`` and runs on "loop".
            Layers are made in float32 and widened here, so assign exact float64 weights afterwards.
    """

    def __init__(
        self,
        *layers: CellLayer | Dropout,
        dt: float = 1.0,
        seed: int = 0,
        backend: str = "auto",
        calibrate: bool | float = True,
        dtype: Any = "float32",
    ) -> None:
        super().__init__(mode=bm.training_mode)
        _check_layers(layers)
        self._dt, self._seed = positive("dt", dt), whole_number("seed", seed, least=0)
        self.backend = backend
        self.calibrate = 0.02 * calibrate if isinstance(calibrate, bool) else positive("calibrate", calibrate)
        if self.calibrate >= 1:
            raise InputError(f"calibrate is a share of steps, below 1, not {calibrate}.")
        dtype = np.dtype(dtype)
        one_of("dtype", dtype.name, ("float32", "float64"))
        if jax.dtypes.canonicalize_dtype(dtype) != dtype:
            raise InputError('A float64 network needs jax.config.update("jax_enable_x64", True) first.')
        self._settled = False  # Whether the gains are final: calibrated, trained or loaded.
        self.layers = bm.NodeList(layers)
        signs = None
        for index, layer in enumerate(self._cell_layers()):
            layer._join(self._dt, np.random.default_rng([self._seed, index]), signs, dtype)
            signs = layer.signs
        if isinstance(layers[0], Dropout):
            layers[0]._position = len(layers)
        for link in jax.eval_shape(self._links):
            _check_cell(link)

    @property
    def dt(self) -> float:
        return self._dt

    @property
    def backend(self) -> str:
        """The back end in use, "native" or "loop". Asking compiles the kernels if they are not cached."""
        return self._backend().name

    @backend.setter
    def backend(self, name: str) -> None:
        one_of("backend", name, BACKENDS)
        self._requested = name

    def run(self, xs: Any, lengths: Any = None) -> jax.Array:
        """(T, B, outputs) for whole sequences (T, B, inputs), from rest. Outputs past ``lengths`` are zero."""
        return self._run(xs, lengths, layer_by_layer=False)[-1]

    def update(self, x: Any) -> jax.Array:
        """One step, for use inside any BrainPy network."""
        for layer in self.layers:
            x = layer(x)
        return x

    def __repr__(self) -> str:
        def brief(layer: Any) -> str:
            if isinstance(layer, Dropout):
                return f"Dropout({layer.rate:g})"
            details = f", {type(layer.cell).__name__}" * isinstance(layer, Spiking)
            return (
                f"{type(layer).__name__}({layer.inputs}, {layer.size}{details}{', recurrent' * (layer.V is not None)})"
            )

        return f"Stack({', '.join(map(brief, self.layers))}, dt={self._dt:g})"

    def _cell_layers(self) -> list[CellLayer]:
        return [layer for layer in self.layers if isinstance(layer, CellLayer)]

    def _links(self, training: bool = False) -> list[Link]:
        links: list[Link] = []
        for layer in self.layers:
            if isinstance(layer, CellLayer):
                links.append(layer._link(kind=Kind(layer.cell, len(links), layer.noise * training)))
            elif links and training:
                links[-1] = replace(links[-1], kind=replace(links[-1].kind, dropout=layer.rate))
        return links

    def _backend(self) -> Backend:
        return select(self._requested, jax.eval_shape(lambda: self._links()))

    def _run(self, xs: Any, lengths: Any, layer_by_layer: bool) -> list[jax.Array]:
        """The last layer's outputs or, layer by layer, each cell layer's before its dropout."""
        settings, backend, layers = context.current(), self._backend(), self._cell_layers()
        if not isinstance(xs, SpikeList):
            xs = bm.as_jax(xs)
        elif not backend.takes_spike_lists:
            xs = xs.dense()
        span = whole_span(xs, lengths, layers[0].inputs, settings.keys)
        if isinstance(self.layers[0], Dropout) and settings.keys is not None:
            xs = self.layers[0].run(xs)

        def run(links: list[Link], xs: Any, lengths: jax.Array, keys: jax.Array) -> tuple[list, list]:
            own = Span(0, span.steps, lengths, keys)
            if layer_by_layer:
                return chunks.run_each(backend.run, links, xs, own, settings.chunking), []
            result = chunks.run(backend.run, links, xs, own, settings.chunking)
            return [result.outputs], result.counts

        if settings.mesh is not None:
            # Left to itself, XLA would hand every device's kernel the whole batch.
            first, second = PartitionSpec(TRIAL_AXIS), PartitionSpec(None, TRIAL_AXIS)
            specs = (PartitionSpec(), first if isinstance(xs, SpikeList) else second, first, first)
            run = jax.shard_map(run, mesh=settings.mesh, in_specs=specs, out_specs=(second, first), check_vma=False)
        outputs, counts = run(self._links(training=settings.keys is not None), xs, span.lengths, span.keys)
        settings.counts.update(zip(map(id, layers), counts, strict=False))
        return outputs

    def _trace(self, xs: Any, lengths: Any) -> list[tuple[jax.Array, jax.Array]]:
        """Each cell layer's outputs and voltages."""
        xs = as_floats(xs)
        span, traces = whole_span(xs, lengths, self._cell_layers()[0].inputs), []
        for link in self._links():
            xs, state = loop.trace(link, xs, span)
            traces.append((xs, state.get("v", state[next(iter(link.kind.cell.state))])))
        return traces


def _check_layers(layers: Sequence[Any]) -> None:
    for index, layer in enumerate(layers):
        if not isinstance(layer, CellLayer | Dropout):
            raise InputError(
                f"A Stack takes Spiking, Dropout and Readout layers, but layer {index} is a {type(layer).__name__}. "
                "For other layers, give the Trainer a bp.DynamicalSystem of your own."
            )
        if isinstance(layer, CellLayer) and (layer._in_stack or any(layer is other for other in layers[:index])):
            raise InputError(f"Layer {index} is already part of a Stack. Make a new layer for each place.")
    sized = [(index, layer) for index, layer in enumerate(layers) if isinstance(layer, CellLayer)]
    if not sized:
        raise InputError("A Stack needs at least one Spiking or Readout layer.")
    for (i, first), (j, second) in pairwise(sized):
        if first.size != second.inputs:
            raise InputError(f"Layer {i} has {first.size} neurons, but layer {j} takes {second.inputs} inputs.")
    if any(isinstance(first, Dropout) and isinstance(second, Dropout) for first, second in pairwise(layers)):
        raise InputError("Two Dropout layers stand in a row. Use one with a higher rate.")


def _check_cell(link: Link) -> None:
    cell, values = link.kind.cell, jax.ShapeDtypeStruct((2, link.size), link.weights.dtype)
    result = jax.eval_shape(
        lambda *arrays: cell.step(*arrays), link.constants, dict.fromkeys(cell.state, values), values
    )
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], dict)) or (
        set(result[0]) != set(cell.state)
    ):
        raise InputError(f"{type(cell).__name__}.step must return (state, output), with state {sorted(cell.state)}.")
