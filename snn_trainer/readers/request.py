"""What ``convert`` was asked for, checked as far as it can be without opening a file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

from ..errors import InputError, one_of, positive, whole_number
from ..trials.clocks import per_second
from .expressions import names_in

USUAL_COLUMNS = {
    "start": ("start_time", "start", "intervals_0"),
    "stop": ("stop_time", "stop", "end_time", "end", "intervals_1"),
}
MATLAB_OPTIONS = ("inputs", "axes", "target_times")
_OF_SPIKES = ("inputs", "axes", "keep_units", "keep_invalid", "spike_time_unit", "unit_column", "units_in")
_FLAGS = {"events": "event", "keep_units": "keep-unit"}


@dataclass(frozen=True)
class Request:
    """The arguments of ``convert`` but its source and destination. See there for their meaning."""

    dt: float
    pool: int
    trials: object
    start: str | None
    onset: str | None
    stop: str | None
    events: Mapping[str, str]
    keep: Sequence[str]
    keep_units: Sequence[str]
    keep_invalid: bool
    label: str | None
    classes: Sequence[str] | None
    regression: bool
    inputs: str | None
    targets: str | None
    target_times: str | None
    continuous: bool
    axes: str | None
    time_unit: str | None
    spike_time_unit: str | None
    unit_column: str | None
    time_column: str | None
    units_in: str | None
    decimal: str | None
    signal: str | None
    rate: str | None
    length: float | None
    rectify: bool
    static: int | None
    image_shape: Sequence[int] | None

    def __post_init__(self) -> None:
        per_second(self.time_unit)
        per_second(self.spike_time_unit)
        one_of("decimal", self.decimal, (None, ".", ","))
        one_of("units_in", self.units_in, (None, "columns", "rows"))
        if self.targets is not None:
            self.refuse("trials whose targets --targets names", "label")
        else:
            self.refuse("trials without --targets", "target_times")
            if self.label is None and self.static is None:
                self.refuse("trials without --label", "classes", "regression")
        if self.static is None:
            self.refuse("anything but --static", "image_shape")
        else:
            whole_number("--static, which counts steps,", self.static)
        if self.signal is None:
            self.refuse("spikes; for a sampled signal, give --signal", "rate", "length", "rectify")
        else:
            self.refuse("--signal", *_OF_SPIKES)
            if self.pool > 1:
                raise InputError("--pool adds up spikes, and does not apply to --signal.")
        if self.rate is not None:
            self.refuse("a signal whose --rate is given", "time_column")
            if not str(self.rate).strip().lower().endswith("hz"):
                raise InputError(f"--rate needs its unit, as in 200Hz or 2kHz, not {self.rate!r}.")
            per_second(self.rate)
        if self.length is not None:
            positive("--length", self.length)
        if self.regression:
            self.refuse("--regression", "classes")
        if self.continuous:
            self.refuse("--continuous", "trials", "label", "keep", "onset", "events")
        if self.units_in is not None:
            self.refuse("--units-in", "unit_column", "time_column")
        for name in self.events.keys() & {"start", "onset", "stop"}:
            raise InputError(f"An event cannot be named {name}, which has an option of its own.")

    def refuse(self, source: str, *options: str) -> None:
        """Refuse whichever of these options was given, as it would do nothing for ``source``."""
        for name in options:
            value = getattr(self, name)
            if value is not None and value is not False and not (isinstance(value, list | dict) and not value):
                raise InputError(f"--{_FLAGS.get(name, name.replace('_', '-'))} does not apply to {source}.")

    def allow(self, source: str, *options: str) -> None:
        """Refuse every option but these, ``dt`` and ``pool``."""
        self.refuse(source, *(field.name for field in fields(self) if field.name not in ("dt", "pool", *options)))

    @property
    def sums(self) -> dict[str, str]:
        """The times that were given, by name."""
        sums = {"start": self.start, "onset": self.onset, "stop": self.stop, **self.events}
        for name, text in sums.items():
            if not isinstance(text, str | None) and text != 0:
                raise InputError(f'{name} must be text such as "start_time" or "onset+500ms", not {text!r}.')
        return {name: str(text) for name, text in sums.items() if text is not None}

    @property
    def named(self) -> list[str]:
        """What the options may mean as columns of the table of trials."""
        names = [] if self.label is None else [self.label]
        return names + [name for text in (*self.sums.values(), *self.keep) for name in names_in(text)]

    @property
    def wanted(self) -> list[str]:
        """Those names, and the usual ones for a start or a stop that was not given."""
        return self.named + [name for edge, usual in USUAL_COLUMNS.items() if edge not in self.sums for name in usual]
