"""Lining up the observations, or the actions, of several tasks by their names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError


class Channel(NamedTuple):
    """One of a named group of ``size`` observations or actions. Tasks share the channels that are equal."""

    group: str
    place: int
    size: int


def named_channels(task: str, spaces: Sequence[Any], width: int) -> list[Channel] | None:
    """What each of a task's channels is, by the spaces of its schedule's members. None if they name nothing.

    A name that the members put on different channels is a modality in each: "stimulus_mod1", "stimulus_mod2". Channels
    that are left without a name are the task's own.
    """
    places: dict[str, list[tuple[int, ...]]] = {}
    for space in spaces:
        names = getattr(space, "name", None)
        for name, where in names.items() if isinstance(names, Mapping) else ():
            found = places.setdefault(str(name), [])
            if (indices := tuple(np.ravel(where).tolist())) not in found:
                found.append(indices)
    if not places:
        return None
    channels: dict[int, Channel] = {}
    for name, found in places.items():
        for modality, indices in enumerate(sorted(found), 1):
            group = name if len(found) == 1 else f"{name}_mod{modality}"
            for place, index in enumerate(indices):
                if index in channels:
                    raise InputError(
                        f"{task} calls channel {index} both {channels[index].group!r} and {group!r}, so it cannot be "
                        "lined up with other tasks. Give its spaces one name a channel."
                    )
                channels[index] = Channel(group, place, len(indices))
    rest = [index for index in range(width) if index not in channels]
    channels |= {index: Channel(task, place, len(rest)) for place, index in enumerate(rest)}
    return [channels[index] for index in range(width)]


def line_up(
    kind: str, named: Mapping[str, list[Channel] | None], widths: Sequence[int]
) -> tuple[list[Channel], list[np.ndarray]]:
    """The channels of all the tasks together, fixation first, and where each task's own lie among them.

    A task that names none is lined up by position, if all the tasks have as many and those with names agree.
    """
    layouts = {tuple(channels) for channels in named.values() if channels is not None}
    unnamed = [task for task, channels in named.items() if channels is None]
    if unnamed and (len(layouts) > 1 or len(set(widths)) > 1):
        counts = ", ".join(f"{task} has {width}" for task, width in zip(named, widths, strict=True))
        raise InputError(
            f"{unnamed[0]} does not name its {kind}s, and the tasks' {kind}s differ ({counts}), so it is not clear "
            f"which belong together. Pass an environment with names: env.unwrapped.{kind}_space.name = "
            '{"fixation": 0, ...}.'
        )
    by_position = next(iter(layouts), [Channel(kind, place, widths[0]) for place in range(widths[0])])
    each = [channels or by_position for channels in named.values()]
    united = sorted(dict.fromkeys(one for own in each for one in own), key=lambda one: one.group != "fixation")
    return united, [np.array([united.index(one) for one in own]) for own in each]


def channel_names(channels: Sequence[Channel]) -> list[str]:
    """Such as "fixation" and "choice 3"; "choice 1 of 2" where groups of one name differ in size."""
    sizes = Counter(group for group, _ in {(one.group, one.size) for one in channels})
    return [
        f"{group} {place} of {size}" if sizes[group] > 1 else f"{group} {place}" if size > 1 else group
        for group, place, size in channels
    ]
