"""Generated trials whose events come at a different time in each trial.

The same ``seed`` gives the same trials, so use another one for validation and a third for the test.
"""

from .cognitive import cued_report, delayed_match_to_sample, evidence_accumulation
from .neurogym import from_neurogym

__all__ = ["cued_report", "delayed_match_to_sample", "evidence_accumulation", "from_neurogym"]
