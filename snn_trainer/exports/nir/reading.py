"""A NIR file or object as one flat graph.

Nodes are read as plain dictionaries, without nir's own type check: that rejects sound files from several tools for
a spare axis of length 1. wiring.py checks the sizes instead.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from string import digits
from typing import Any

import numpy as np

from ...errors import InputError, inform, require

PORT = "Port"  # The type given to the Input and Output nodes of nested graphs, which only pass values on.


@dataclass(frozen=True)
class NirNode:
    name: str
    type: str
    fields: dict[str, Any]
    metadata: dict[str, Any]  # Its own, over that of the graphs around it.
    sources: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.type} node {self.name!r}"

    def array(self, key: str, default: float | None = None) -> np.ndarray:
        given = self.fields.get(key)
        values = np.asarray(default if given is None else given)
        if values.dtype.kind not in "biuf" or not values.size or not np.isfinite(values).all():
            raise InputError(f"The {self} needs finite numbers for {key}.")
        return values.astype(float)


def read(source: Any) -> dict[str, NirNode]:
    """The nodes by name, those of nested graphs as "outer.inner"."""
    nir = require("nir", "nir")
    if isinstance(source, str | os.PathLike):
        graph = _read_file(Path(source))
    elif isinstance(source, nir.NIRNode):
        graph = source.to_dict()
    else:
        raise InputError(f"from_nir takes the path of a .nir file or a nir.NIRGraph, not a {type(source).__name__}.")
    if graph.get("type") != "NIRGraph":
        raise InputError(f"This is a lone {graph.get('type')} node. Make it a graph with nir.NIRGraph.from_list(node).")
    nodes: dict[str, NirNode] = {}
    _add(graph, "", {}, nodes)
    return nodes


def _read_file(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with require("h5py", "nir").File(path, "r") as file:
            return require("nir.serialization", "nir").hdf2dict(file["node"])
    except (OSError, KeyError, AttributeError) as error:
        raise InputError(f"{path} is not a NIR file, or is damaged ({error}).") from error


def _add(graph: dict[str, Any], prefix: str, metadata: dict[str, Any], nodes: dict[str, NirNode]) -> None:
    members, metadata = graph.get("nodes", {}), metadata | graph.get("metadata", {})
    for key, member in members.items():
        kind = str(member.get("type"))
        if kind == "NIRGraph":
            _add(member, f"{prefix}{key}.", metadata, nodes)
        elif prefix + key in nodes:
            raise InputError(f"Two nodes go by the name {prefix + key!r}. Rename one.")
        else:
            kind = PORT if prefix and kind in ("Input", "Output") else kind
            nodes[prefix + key] = NirNode(prefix + key, kind, member, metadata | member.get("metadata", {}))

    def end(key: str, port: str) -> str:
        if prefix + key in nodes:
            return prefix + key
        if key not in members:
            raise InputError(f"An edge names {prefix + key!r}, but the graph has no such node.")
        ports = [name for name, inner in members[key].get("nodes", {}).items() if inner.get("type") == port]
        if len(ports) != 1:
            raise InputError(f"The nested graph {prefix + key!r} needs one {port} node, but has {len(ports)}.")
        return f"{prefix}{key}.{ports[0]}"

    for first, second in _edges(graph, prefix):
        source, target = end(first, "Output"), nodes[end(second, "Input")]
        if source in target.sources:
            raise InputError(f"The edge from {source!r} to {target.name!r} is listed twice. Remove one.")
        target.sources.append(source)


def _edges(graph: dict[str, Any], prefix: str) -> list[list[str]]:
    edges = [[x.decode() if isinstance(x, bytes) else str(x) for x in edge] for edge in graph.get("edges", ())]
    members, named = set(graph.get("nodes", {})), {name for edge in edges for name in edge}
    unknown, unused = named - members, members - named
    # Some exporters number a node but not its edges. A node of any other name may be a spare one, and is not taken.
    if len(unknown) == len(unused) == 1:
        (old,), (new,) = unknown, unused
        if old.rstrip(digits) == new.rstrip(digits):
            inform(f"Edges name {prefix + old!r}, which does not exist. Taking {prefix + new!r}, which has no edges.")
            return [[new if name == old else name for name in edge] for edge in edges]
    return edges
