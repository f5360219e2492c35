"""A fixture for tests that make many runs and look at none of their pictures."""

from pathlib import Path

import pytest
from matplotlib.figure import Figure


@pytest.fixture
def blank_pictures(monkeypatch):
    """Rendering a figure takes longer than a small training, so each is saved as an empty file."""
    monkeypatch.setattr(Figure, "savefig", lambda _, path, **__: Path(path).touch())
