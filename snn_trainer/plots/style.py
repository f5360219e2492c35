"""What all plots share: colours, the figure, and saving it."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from ..errors import InputError
from ..files import atomic

PathLike = str | os.PathLike[str]

# Okabe and Ito's colours, which stay apart under the common kinds of colour blindness, less their faint yellow.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#666666"
SHADE = "#E4E4E4"

# By default matplotlib turns letters into outlines, which a drawing program cannot edit and journals refuse.
_EDITABLE_TEXT = {"pdf.fonttype": 42, "ps.fonttype": 42, "svg.fonttype": "none"}


class _NotebookFigure(Figure):
    """A notebook draws a plain ``Figure`` only once pyplot has been used, and this one always."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()


def colours(n: int) -> list[Any]:
    """One colour for each of n things. Past the palette they run along a scale that also reads in grey."""
    return list(PALETTE[:n]) if n <= len(PALETTE) else shades(n)


def shades(n: int) -> list[Any]:
    """Colours for n things that have an order."""
    return list(colormaps["viridis"](np.linspace(0, 0.88, n)))


def panels(rows: int = 1, columns: int = 1, *, size: tuple[float, float] = (6.4, 4), **shared: Any) -> list[Axes]:
    """The axes, row by row, of a new figure whose panels have ``size`` inches each."""
    figure = _NotebookFigure(figsize=(size[0] * columns, size[1] * rows), dpi=130, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return axes


def finish(ax: Axes, path: PathLike | None) -> Figure:
    """The figure that holds ``ax``, saved if there is a path."""
    figure = ax.figure.figure
    assert isinstance(figure, Figure)
    for text in figure.findobj(Text):
        if text.get_text():  # Numbers on the axes are still empty, and keep the user's matplotlib settings.
            text.set(parse_math=False, usetex=False)  # A class named "$5 or $10" is no formula.
    if path is not None:
        kind = Path(path).suffix[1:].lower()
        if kind not in FigureCanvasBase.get_supported_filetypes():
            raise InputError(f"A plot's file name must end in .png, .pdf, .svg or the like, not {os.fspath(path)!r}.")
        with atomic(path) as scratch, rc_context(_EDITABLE_TEXT):
            figure.savefig(scratch, format=kind)
    return figure
