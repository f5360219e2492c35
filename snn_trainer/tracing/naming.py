"""The names that a network's authors gave its populations and states."""

import heapq
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import brainstate

from ..fingerprints import is_library

_CONTAINERS = re.compile("Sequential|Group|Network")


def authors_path(path: str) -> str:
    """A layer that was named in a ``bp.Sequential`` or the like is reached as ``net.name``."""
    return re.sub(r"(^|(?<=\.))children\.(?=[^\W\d])", "", path)


def module_parts(root: brainstate.nn.Module) -> dict[str, Any]:
    """Every module and state, once, by the path through which the authors hold it, not one through a projection."""
    found: dict[str, Any] = {}
    seen = set()
    order = itertools.count()
    queue: list[tuple[int, int, int, str, Any]] = [(0, 0, next(order), "", root)]
    while queue:
        private, borrowed, _, path, item = heapq.heappop(queue)
        if id(item) in seen:
            continue
        seen.add(id(item))
        if isinstance(item, brainstate.graph.Node | brainstate.State):
            found[path] = item
        kind = type(item)
        is_authors = not is_library(kind.__module__) or _CONTAINERS.search(kind.__name__) or kind in (list, tuple, dict)
        for name, child in _children(item):
            rank = private + name.startswith("_"), borrowed + (not is_authors), next(order)
            heapq.heappush(queue, (*rank, f"{path}.{name}" if path else name, child))
    return found


def follow(root: object, path: str) -> object:
    """What a dotted path of attributes, keys and indices leads to, or None."""
    item: Any = root
    for name in path.split("."):
        if isinstance(item, Mapping):
            item = item.get(name)
        elif isinstance(item, list | tuple):
            item = item[int(name)] if name.isdecimal() and int(name) < len(item) else None
        else:
            item = getattr(item, name, None)
    return item


def _children(item: object) -> Iterator[tuple[str, Any]]:
    if isinstance(item, brainstate.graph.Node):
        entries = list(vars(item).items())
    elif isinstance(item, dict):
        entries = [(key if str(key).isidentifier() else str(i), x) for i, (key, x) in enumerate(item.items())]
    else:
        entries = [(str(i), x) for i, x in enumerate(item)] if isinstance(item, list | tuple) else []
    kinds = (brainstate.graph.Node, brainstate.State, dict, list, tuple)
    return ((name, child) for name, child in entries if isinstance(child, kinds))
