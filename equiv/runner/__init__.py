"""One case, as pytest's process sees it: sending jobs to its workers, and remembering what they gave.

Nothing here imports torch or the user's code.
"""

from equiv.runner.case_runner import CaseRunner
from equiv.runner.settings import Settings

__all__ = ["CaseRunner", "Settings"]
