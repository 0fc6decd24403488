"""One case in its workers: record the reference, convert it, and hold a backend against the recording.

`Trial` runs in the caller's process, which never imports torch. The other modules are the jobs that it sends out.
"""

from equiv.trial.conversion import Converted
from equiv.trial.goldens import Baseline
from equiv.trial.judging import Entry, Outcome
from equiv.trial.streams import Stream
from equiv.trial.trial import Settings, Trial
from equiv.trial.workshop import Workshop

__all__ = ["Baseline", "Converted", "Entry", "Outcome", "Settings", "Stream", "Trial", "Workshop"]
