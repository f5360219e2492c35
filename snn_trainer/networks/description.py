"""A network's structure as JSON, so that a run folder can rebuild it. Its numbers are in the checkpoint."""

import dataclasses
from importlib import import_module
from typing import Any

import numpy as np

from ..cells import Cell, Parameter
from ..errors import InputError
from ..plasticity import Plasticity
from ..surrogates import Surrogate
from .drive import PoissonDrive
from .layers import Conv, Layer, Readout, Spiking
from .network import Network
from .pools import MaxPool, MeanPool, SumPool
from .population import Population
from .projection import Projection
from .relays import Dropout, Relay
from .residual import Residual
from .stack import Stack
from .wiring import Wiring

Json = dict[str, Any]

# Run folders hold these names, whatever the classes come to be called.
_LAYERS: dict[str, Any] = {"Spiking": Spiking, "Readout": Readout, "Conv": Conv}
_RELAYS: dict[str, Any] = {"Dropout": Dropout, "SumPool": SumPool, "MeanPool": MeanPool, "MaxPool": MaxPool}
_HOMES = ("..cells", "..surrogates", "..cells.imported", "..plasticity")
_SCALINGS = ("input_scaling", "output_scaling")
_BY_HAND = "Build it in Python and call trainer.restore(run)."


def describe(net: Network) -> Json:
    described: Json = {
        "dt": net.dt,
        "seed": net.seed,
        "calibrate": net.calibrate or False,
        "dtype": net.graph.dtype.name,
    }
    described |= {name: getattr(net, name) is not None for name in _SCALINGS}
    parts = (net, *net.graph.parts())
    described["rewritten"] = sorted({f"{type(part).__name__}.{name}" for part in parts for name in part.overrides()})
    if isinstance(net, Stack):
        return described | {"layers": list(map(_layer, net.layers))}
    return described | {
        "inputs": net.graph.inputs,
        "populations": [{"name": name, **_population(population)} for name, population in net.populations.items()],
        "projections": list(map(_projection, net.projections)),
        "outputs": net.graph.outputs,
    }


def rebuild(described: Json, backend: str) -> Network:
    """The network, with freshly drawn numbers and full masks."""
    if "class" in described:
        raise InputError(f"The run trained a {described['class']}, which only its own code can build. {_BY_HAND}")
    if described["rewritten"]:
        raise InputError(f"The run's network has its own {', '.join(described['rewritten'])}. {_BY_HAND}")
    options: Json = {name: described[name] for name in ("dt", "seed", "calibrate", "dtype")}
    options["backend"] = backend
    options |= {name: (1.0, 0.0) for name in _SCALINGS if described[name]}
    if "layers" in described:
        return Stack(*(_rebuilt_layer(**layer) for layer in described["layers"]), **options)
    populations = {own["name"]: _rebuilt_population(**own) for own in described["populations"]}
    projections = [_rebuilt_projection(**own) for own in described["projections"]]
    net = Network(described["inputs"], populations, projections, described["outputs"], **options)
    for projection, own in zip(projections, described["projections"], strict=True):
        _open_mask(projection, own["mask"])
    return net


def _population(population: Population) -> Json:
    return {
        "size": population.size if len(population.shape) == 1 else population.shape,
        "cell": encoded(population.cell),
        "frozen": sorted(population.frozen),
        "excitatory": None if population.signs is None else float(np.mean(population.signs > 0)),
        "noise": population.noise,
        "biases": population.bias.size,
    } | ({"poisson": list(map(dataclasses.astuple, population.poisson))} if population.poisson else {})


def _rebuilt_population(name: str, **options: Any) -> Population:
    return Population(poisson=[PoissonDrive(*own) for own in options.pop("poisson", ())], **_neuron_options(options))


def _neuron_options(options: Json) -> Json:
    options["cell"] = _decoded(options["cell"])
    options["bias"] = np.zeros(options.pop("biases"))
    return options


def _projection(projection: Projection) -> Json:
    return {
        **{name: getattr(projection, name) for name in ("source", "target", "port", "trained", "bits", "identity")},
        "groups": projection.groups,
        "mask": projection.mask is not None,
        "delay": encoded(projection.delay_setting),
        "via": [relay.settings() for relay in projection.via],
        **_geometry(projection),
        **_synapses(projection),
        **_norm(projection),
        **({} if projection.plasticity_rule is None else {"plasticity": encoded(projection.plasticity_rule)}),
    }


def _rebuilt_projection(mask: bool, delay: object, via: list[Json], **options: Any) -> Projection:
    options = _wired(options) | {"plasticity": _decoded(options.get("plasticity"))}
    return Projection(delay=_decoded(delay), via=[_rebuilt_layer(**relay) for relay in via], **options)


def _geometry(projection: Projection) -> Json:
    pairs = zip(("kernel", "stride", "padding", "dilation"), projection.kernel or (), strict=False)
    return {name: pair[1] if len(projection.source_shape) == 2 else pair for name, pair in pairs}


def _norm(projection: Projection) -> Json:
    return {} if projection.norm is None else {"norm": "batch"}


def _synapses(projection: Projection, prefix: str = "") -> Json:
    """Of a sparse projection. Its wiring is among its variables."""
    return {f"{prefix}synapses": [projection.W.size, *projection.sizes]} if projection.is_sparse else {}


def _wired(options: Json) -> Json:
    """With some wiring of the right size in the place of each count of synapses."""
    for prefix in ("", "recurrent_"):
        if described := options.pop(f"{prefix}synapses", None):
            options[f"{prefix}connect"] = Wiring.at(np.arange(described[0]), described[1:])
    return options


def _open_mask(projection: Projection, is_masked: bool) -> None:
    if is_masked:
        projection.mask = np.ones(projection.W.shape, bool)


def _layer(layer: Population | Relay | Residual) -> Json:
    if isinstance(layer, Relay):
        return layer.settings()
    if isinstance(layer, Residual):
        shortcut = None if layer.shortcut is None else _layer(layer.shortcut)
        return {"kind": "Residual", "layers": list(map(_layer, layer.layers)), "join": layer.join, "shortcut": shortcut}
    if not isinstance(layer, Layer):
        return {"kind": "Population", **_population(layer)}
    kind = next(name for name, own in _LAYERS.items() if isinstance(layer, own))
    into, *recurrent = layer.projections
    described = {"kind": kind, "inputs": layer.inputs, **_population(layer), "mask": layer.mask is not None}
    described |= {"bits": into.bits, "delay": encoded(into.delay_setting), **_synapses(into), **_norm(into)}
    if into.kernel is not None:
        return described | {"inputs": into.source_shape, **_geometry(into)}
    if not layer.spiking:
        del described["excitatory"]
        return described
    for own in recurrent:
        described |= {"recurrent_bits": own.bits, "recurrent_delay": encoded(own.delay_setting)}
        described |= _synapses(own, "recurrent_")
    return described | {"recurrent": bool(recurrent), "recurrent_mask": layer.recurrent_mask is not None}


def _rebuilt_layer(kind: str, **options: Any) -> Any:
    if kind in _RELAYS:
        return _RELAYS[kind](**options)
    if kind == "Population":
        return _rebuilt_population(kind, **options)
    if kind == "Residual":
        shortcut = options["shortcut"] and _rebuilt_layer(**options["shortcut"])
        return Residual(*(_rebuilt_layer(**own) for own in options["layers"]), join=options["join"], shortcut=shortcut)
    if "kernel" in options:
        options["channels"] = options.pop("size")[0]
    options |= {name: _decoded(options[name]) for name in ("delay", "recurrent_delay") if name in options}
    masks = options.pop("mask"), options.pop("recurrent_mask", False)
    bits = options["bits"], options.pop("recurrent_bits", None)
    noise = options.pop("noise")
    drive = [PoissonDrive(*own) for own in options.pop("poisson", ())]
    layer = _LAYERS[kind](**_neuron_options(_wired(options)))
    layer.poisson = drive
    layer.noise = noise
    for projection, is_masked, own_bits in zip(layer.projections, masks, bits, strict=False):
        _open_mask(projection, is_masked)
        projection.bits = own_bits
    return layer


def encoded(value: object) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return {"tuple": list(map(encoded, value))}
    if isinstance(value, list) or hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    kind = type(value)
    if dataclasses.is_dataclass(value) and kind.__module__.startswith("snn_trainer."):
        fields = {field.name: encoded(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"class": kind.__name__, **fields}
    settings = {k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, bool | int | float | str)}
    return {"custom": getattr(value, "__name__", kind.__name__), **settings}


def _decoded(value: object) -> Any:
    if isinstance(value, list):
        return np.asarray(value)
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(map(_decoded, value["tuple"]))
    for home in _HOMES if "class" in value else ():
        kind = getattr(import_module(home, __package__), value["class"], None)
        if isinstance(kind, type) and issubclass(kind, Cell | Parameter | Plasticity | Surrogate):
            return kind(**{name: _decoded(field) for name, field in value.items() if name != "class"})
    raise InputError(
        f"The network uses {value.get('custom') or value.get('class')}, which is not part of snn_trainer and so cannot "
        f"be rebuilt from the run folder. {_BY_HAND}"
    )
