"""Which steps of each trial are scored.

A window is a rule, not an array: it becomes a (T, B) mask inside the compiled step, so new onsets compile nothing.
"""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .batch import Batch, targets_per_step
from .errors import InputError, whole_number
from .masks import labelled_steps, scored_steps, within

__all__ = ["Window", "after", "before", "between", "last", "whole"]

Steps = np.ndarray | jax.Array | int


class Window(ABC):
    """A half-open set of steps in each trial. Combine windows with ``&``, ``|`` and ``~``.

    Example:
        >>> window = after("go").shift(2) & ~last(1)
        >>> window.covers(np.arange(8), {"go": 3}, 8).nonzero()[0].tolist()
        [5, 6]
    """

    @abstractmethod
    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        """Whether the steps ``t`` lie inside, before the cut to the length. NumPy or JAX arrays that broadcast.

        Example:
            >>> before().covers(np.arange(3)[:, None], {"onset": np.array([1, 2])}, 3).tolist()
            [[True, True], [False, True], [False, False]]
        """

    def mask(self, batch: Batch) -> jax.Array:
        """The trials' mask, with no weight outside the window or past a trial's length. ``st.losses`` takes it.

        It is bool (T, B), unless the trials' own mask says more: then it is float if that holds weights, and
        (T, B, K) if that is by output.

        Example:
            >>> batch = Batch(np.zeros((4, 1, 3)), None, lengths=np.array([3]), events={"onset": np.array([1])})
            >>> after().mask(batch)[:, 0].tolist()
            [False, True, True, False]
        """
        return _cut(self, jnp.arange(batch.steps)[:, None], batch.events, batch.lengths, batch.mask)

    def scored(self, batch: Batch) -> jax.Array:
        """Bool (T, B), whatever the trials' mask: where some output has weight, and a target that is not NaN.

        Example:
            >>> targets, weights = np.array([1.0, np.nan]), np.array([[0.0, 1.0], [0.5, 1.0]])
            >>> batch = Batch(np.zeros((2, 2, 3)), targets, np.array([2, 2]), {"onset": np.array([0, 0])}, weights)
            >>> after().scored(batch).tolist()
            [[False, False], [True, False]]
        """
        return scored_steps(self.mask(batch), batch.targets, targets_per_step(batch))

    def shift(self, steps: int) -> "Window":
        """Move the window's edges later by ``steps`` (earlier if negative). An open side stays open.

        Example:
            >>> after().shift(-1).covers(np.arange(4), {"onset": 2}, 4).tolist()
            [False, True, True, True]
        """
        return _Shifted(self, whole_number("shift, which counts steps,", steps, least=None))

    def __and__(self, other: "Window") -> "Window":
        return _Joined(self, "&", other) if isinstance(other, Window) else NotImplemented

    def __or__(self, other: "Window") -> "Window":
        return _Joined(self, "|", other) if isinstance(other, Window) else NotImplemented

    def __invert__(self) -> "Window":
        return _Outside(self)

    def __bool__(self) -> bool:
        raise InputError("Windows combine with &, | and ~, not with and, or and not.")


def after(event: str = "onset") -> Window:
    """From the event's step, which is included, to the end of the trial.

    Example:
        >>> after().covers(np.arange(4), {"onset": 1}, lengths=4).tolist()
        [False, True, True, True]
    """
    return _Span(_event_name(event), None)


def before(event: str = "onset") -> Window:
    """From the start of the trial up to the event's step, which is left out.

    Example:
        >>> before().covers(np.arange(4), {"onset": 1}, lengths=4).tolist()
        [True, False, False, False]
    """
    return _Span(None, _event_name(event))


def between(a: str, b: str) -> Window:
    """From event ``a`` up to event ``b``.

    Example:
        >>> between("onset", "go").covers(np.arange(4), {"onset": 1, "go": 3}, lengths=4).tolist()
        [False, True, True, False]
    """
    return _Span(_event_name(a), _event_name(b))


def last(steps: int) -> Window:
    """The last ``steps`` steps of each trial's own length.

    Example:
        >>> last(1).covers(np.arange(4), {"onset": 1}, lengths=4).tolist()
        [False, False, False, True]
    """
    return _Last(whole_number("last(steps)", steps))


def whole() -> Window:
    """Every step of the trial.

    Example:
        >>> whole().covers(np.arange(4), {"onset": 1}, lengths=4).tolist()
        [True, True, True, True]
    """
    return _Whole()


def host_mask(
    window: Window, steps: int, events: Mapping[str, np.ndarray], lengths: np.ndarray, labelled: np.ndarray | None
) -> np.ndarray:
    """Bool (T, N) in NumPy, for checks and plots: the steps on which ``window.mask`` has any weight."""
    return labelled_steps(_cut(window, np.arange(steps)[:, None], events, lengths, labelled))


def parse(text: str) -> Window:
    """The window whose ``repr`` is ``text``. Nothing in the text is executed."""
    makers: dict[str, Callable[..., Window]] = {make.__name__: make for make in (after, before, between, last, whole)}

    def build(node: ast.expr) -> Window:
        match node:
            case ast.BinOp(left, ast.BitAnd(), right):
                return build(left) & build(right)
            case ast.BinOp(left, ast.BitOr(), right):
                return build(left) | build(right)
            case ast.UnaryOp(ast.Invert(), operand):
                return ~build(operand)
            case ast.Call(ast.Attribute(inner, "shift"), [steps], []):
                return build(inner).shift(ast.literal_eval(steps))
            case ast.Call(ast.Name(name), arguments, []):
                return makers[name](*(a.id if isinstance(a, ast.Name) else ast.literal_eval(a) for a in arguments))
            case ast.Name(name):
                return makers[name]()
        raise SyntaxError

    try:
        return build(ast.parse(text.strip(), mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{text!r} is not a window. Examples: after, whole, last(20), 'between(onset, go)', "
            "'after(go).shift(5) & ~last(10)'."
        ) from None


def _cut(window: Window, t: Steps, events: Mapping[str, Steps], lengths: Steps, labelled: Steps | None) -> Any:
    inside = window.covers(t, events, lengths) & (t < lengths)
    return inside if labelled is None else within(labelled, inside)


def _event_name(event: object) -> str:
    if not isinstance(event, str):
        raise InputError(f"A window takes an event's name, not {event!r}. Give the steps as Trials(events={{...}}).")
    return event


@dataclass(frozen=True, repr=False)
class _Span(Window):
    start: str | None
    stop: str | None

    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        for name in (self.start, self.stop):
            if name is not None and name not in events:
                raise InputError(f"The window {self} needs the event {name!r}; the trials have {sorted(events)}.")
        started = True if self.start is None else t >= events[self.start]
        return started if self.stop is None else started & (t < events[self.stop])

    def __repr__(self) -> str:
        if self.stop is None:
            return f"after({self.start!r})"
        return f"before({self.stop!r})" if self.start is None else f"between({self.start!r}, {self.stop!r})"


@dataclass(frozen=True, repr=False)
class _Last(Window):
    steps: int

    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        return (t >= lengths - self.steps) & (t < lengths)

    def __repr__(self) -> str:
        return f"last({self.steps})"


@dataclass(frozen=True, repr=False)
class _Whole(Window):
    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        return (t >= 0) & (t < lengths)

    def __repr__(self) -> str:
        return "whole()"


@dataclass(frozen=True, repr=False)
class _Shifted(Window):
    inner: Window
    steps: int

    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        return self.inner.covers(t - self.steps, events, lengths)

    def __repr__(self) -> str:
        return f"{self.inner}.shift({self.steps})"


@dataclass(frozen=True, repr=False)
class _Joined(Window):
    left: Window
    operator: str
    right: Window

    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        left, right = (side.covers(t, events, lengths) for side in (self.left, self.right))
        return left & right if self.operator == "&" else left | right

    def __repr__(self) -> str:
        return f"({self.left} {self.operator} {self.right})"


@dataclass(frozen=True, repr=False)
class _Outside(Window):
    inner: Window

    def covers(self, t: Steps, events: Mapping[str, Steps], lengths: Steps) -> Any:
        return ~self.inner.covers(t, events, lengths)

    def __repr__(self) -> str:
        return f"(~{self.inner})"
