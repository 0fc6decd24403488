"""What a run, rather than a case, decides."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from equiv.cache import Cache

DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Settings:
    golden: Path | None = None
    """The folder of goldens. Without one, backends are held against the live reference."""
    update: bool = False
    timeout: float = DEFAULT_TIMEOUT
    cache: Cache | None = None
    devices: Mapping[str, str] = field(default_factory=dict)
    """From each device's name, in lower case, to the command that reaches it."""
