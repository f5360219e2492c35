"""A Stack's structure as JSON, so that a run folder can rebuild it. Its numbers are in the checkpoint."""

import dataclasses
from importlib import import_module
from typing import Any

import numpy as np

from ..cells import Cell, Parameter
from ..errors import InputError
from ..surrogates import Surrogate
from .dropout import Dropout
from .neurons import Readout, Spiking
from .stack import Stack

# Run folders name classes by these names, so a class that moves needs only a new entry here.
_HOMES = ("..cells", "..surrogates", "..nir.cells")


def describe(net: Stack) -> dict[str, Any]:
    options = {"dt": net.dt, "seed": net._seed, "calibrate": net.calibrate or False}
    return {**options, "dtype": net._cell_layers()[0].W.dtype.name, "layers": list(map(_layer, net.layers))}


def rebuild(description: dict[str, Any], backend: str) -> Stack:
    layers = [_rebuilt_layer(**layer) for layer in description["layers"]]
    return Stack(*layers, backend=backend, **{name: value for name, value in description.items() if name != "layers"})


def _layer(layer: Any) -> dict[str, Any]:
    if isinstance(layer, Dropout):
        return {"kind": "Dropout", "rate": layer.rate}
    shared = {
        "inputs": layer.inputs,
        "size": layer.size,
        "cell": _encoded(layer.cell),
        "frozen": sorted(layer.frozen),
        "mask": layer.mask is not None,
    }
    if isinstance(layer, Readout):
        return {"kind": "Readout", **shared}
    return {
        "kind": "Spiking",
        **shared,
        "recurrent": layer.V is not None,
        "recurrent_mask": layer.recurrent_mask is not None,
        "excitatory": None if layer.signs is None else float(np.mean(layer.signs > 0)),
        "noise": layer.noise,
    }


def _rebuilt_layer(kind: str, **options: Any) -> Any:
    if kind == "Dropout":
        return Dropout(**options)
    options["cell"] = _decoded(options["cell"])
    for name, rows in (("mask", options["inputs"]), ("recurrent_mask", options["size"])):
        if options.pop(name, False):
            options[name] = np.ones((rows, options["size"]), bool)
    return (Readout if kind == "Readout" else Spiking)(**options)


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, tuple):
        return {"tuple": list(map(_encoded, value))}
    if isinstance(value, list) or hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    kind = type(value)
    if dataclasses.is_dataclass(value) and kind.__module__.startswith("snn_trainer."):
        fields = {field.name: _encoded(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"class": kind.__name__, **fields}
    settings = {k: v for k, v in getattr(value, "__dict__", {}).items() if isinstance(v, bool | int | float | str)}
    return {"custom": getattr(value, "__name__", kind.__name__), **settings}


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return np.asarray(value)
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(map(_decoded, value["tuple"]))
    for home in _HOMES if "class" in value else ():
        kind = getattr(import_module(home, __package__), value["class"], None)
        if isinstance(kind, type) and issubclass(kind, Cell | Parameter | Surrogate):
            return kind(**{name: _decoded(field) for name, field in value.items() if name != "class"})
    raise InputError(
        f"The network uses {value.get('custom') or value.get('class')}, which is not part of snn_trainer and so cannot "
        "be rebuilt from the run folder. Build the network in Python and call trainer.restore(run)."
    )
