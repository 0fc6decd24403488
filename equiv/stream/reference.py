"""What backends are held against."""

from collections.abc import Sequence
from typing import Protocol

from equiv.records.tensors import Arrays
from equiv.stream.inputs import Inputs
from equiv.stream.loop import Runner


class Reference(Runner, Protocol):
    """A case's model, with its tensors under the case's names. This is all that recording it needs."""

    @property
    def inputs(self) -> Sequence[str]: ...

    @property
    def outputs(self) -> Sequence[str]:
        """Complete after the first call."""

    def initial_state(self, inputs: Inputs) -> Arrays: ...

    def weights_digest(self) -> str:
        """May explain a failure, but never causes one."""
