import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    """The folder of public recordings that data/README.md describes."""
    if not os.environ.get("SNN_TRAINER_DATA"):
        pytest.skip("SNN_TRAINER_DATA is not set")
    return Path(os.environ["SNN_TRAINER_DATA"])
