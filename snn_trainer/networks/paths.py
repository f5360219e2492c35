"""Naming a BrainPy object's parts by attribute path. BrainPy's own names count up through a process."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Any

import brainpy.math as bm
import brainstate

_TRACKED = (bm.NodeList, bm.NodeDict, bm.VarList, bm.VarDict)


def parts(root: object, *, plain_containers: bool = False) -> dict[str, Any]:
    """Every node and variable under ``root``, once, by its shortest path. The root's is ""."""
    found, seen, queue = {}, {id(root)}, deque([("", root)])
    while queue:
        path, item = queue.popleft()
        if isinstance(item, bm.BrainPyObject | brainstate.State):
            found[path] = item
        for name, child in _children(item, plain_containers):
            if id(child) not in seen:
                seen.add(id(child))
                queue.append((f"{path}.{name}" if path else name, child))
    return found


def variables(root: object) -> dict[str, Any]:
    return {
        path: part
        for path, part in parts(root).items()
        if isinstance(part, brainstate.State) and not isinstance(part, bm.VariableView)
    }


def _children(item: object, plain_containers: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(item, brainstate.State):
        return
    if isinstance(item, bm.BrainPyObject):
        for name, value in vars(item).items():
            if name in ("_implicit_vars", "_implicit_nodes") or _is_part(value, plain_containers):
                yield name, value
    elif isinstance(item, dict | list | tuple):
        for index, (key, value) in enumerate(item.items() if isinstance(item, dict) else enumerate(item)):
            if _is_part(value, plain_containers):
                yield str(key if _is_stable(key, value) else index), value


def _is_part(value: object, plain_containers: bool) -> bool:
    containers = (dict, list, tuple) if plain_containers else _TRACKED
    return isinstance(value, (bm.BrainPyObject, brainstate.State, *containers))


def _is_stable(key: object, value: object) -> bool:
    """BrainPy keys many things by a name such as "Dense7", by a repr, or by an id."""
    return isinstance(key, str) and key.isidentifier() and not re.search(rf"[A-Z][A-Za-z]+\d|{id(value)}", key)
