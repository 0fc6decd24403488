"""What calibration found for one tensor at one step, and its packed form. docs/goldens.md describes the bytes."""

import struct
import zlib
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from equiv.compare.limits import UNREADABLE, Floor, NoFloor, unpack
from equiv.compare.spreads import Spreads
from equiv.records.arithmetic import Arithmetic
from equiv.records.tensors import Array

_IN_SECTIONS = b"\2"
_SECTION = struct.Struct("<cI")
_FLOOR, _SPREADS, _ARM_FLOOR, _ARM_WIDENING, _SHAPE_VARIES, _UNSEEN = b"f", b"s", b"a", b"w", b"v", b"u"
_WIDENING = struct.Struct("<h")


@dataclass(frozen=True)
class Calibration:
    ieee: Floor | NoFloor
    arm: Floor | None = None
    """Absent where ARM computes this model as others do. Its spreads are the sample of `ieee`'s, made wider."""
    shape_varies: bool = False
    """Rounding changed the tensor's shape in some probe."""
    unseen: str = ""
    """Arithmetic that the probes could not look into, such as "numpy". It is named at one step only."""

    def floor(self, arithmetic: Arithmetic) -> Floor | NoFloor:
        return self.arm if arithmetic == "arm" and self.arm else self.ieee

    def without_spreads(self) -> Self:
        ieee = replace(self.ieee, spreads=None) if isinstance(self.ieee, Floor) else self.ieee
        return replace(self, ieee=ieee, arm=self.arm and replace(self.arm, spreads=None))

    def pack(self) -> Array:
        """A floor and nothing else is packed as in format 1; anything more, as a list of sections."""
        sections = {_FLOOR: self.ieee.pack().tobytes()}
        spreads = self.ieee.spreads if isinstance(self.ieee, Floor) else None
        if spreads:
            sections[_SPREADS] = spreads.pack()
        if self.arm:
            sections[_ARM_FLOOR] = self.arm.pack().tobytes()
        if self.arm and self.arm.spreads and spreads:
            sections[_ARM_WIDENING] = _WIDENING.pack(self.arm.spreads.top - spreads.top)
        if self.shape_varies:
            sections[_SHAPE_VARIES] = b""
        if self.unseen:
            sections[_UNSEEN] = self.unseen.encode(errors="replace")
        if len(sections) == 1:
            return np.frombuffer(sections[_FLOOR], np.uint8)
        parts = (_SECTION.pack(tag, len(content)) + content for tag, content in sections.items())
        return np.frombuffer(_IN_SECTIONS + b"".join(parts), np.uint8)

    @classmethod
    def unpack(cls, packed: Array | None) -> Self:
        if packed is None:
            return cls(NoFloor("it has no calibrated tolerance"))
        data = packed.tobytes()
        if not data.startswith(_IN_SECTIONS):
            return cls(unpack(data))
        try:
            return cls._of_sections(_split(data))
        except (struct.error, zlib.error, KeyError):
            return cls(UNREADABLE)

    @classmethod
    def _of_sections(cls, sections: dict[bytes, bytes]) -> Self:
        ieee = unpack(sections[_FLOOR])
        arm = unpack(sections[_ARM_FLOOR]) if _ARM_FLOOR in sections else None
        if isinstance(arm, NoFloor):
            return cls(arm)
        if _SPREADS in sections and isinstance(ieee, Floor):
            spreads = Spreads.unpack(sections[_SPREADS])
            ieee = replace(ieee, spreads=spreads)
            if arm and _ARM_WIDENING in sections:
                (widening,) = _WIDENING.unpack(sections[_ARM_WIDENING])
                arm = replace(arm, spreads=replace(spreads.sampled(), top=spreads.top + widening))
        unseen = sections.get(_UNSEEN, b"").decode(errors="ignore")
        return cls(ieee, arm, _SHAPE_VARIES in sections, unseen)


def size_of_spreads(packed: Array) -> int:
    """In bytes."""
    data = packed.tobytes()
    return len(_split(data).get(_SPREADS, b"")) if data.startswith(_IN_SECTIONS) else 0


def _split(data: bytes) -> dict[bytes, bytes]:
    sections, start = {}, len(_IN_SECTIONS)
    while start < len(data):
        tag, length = _SECTION.unpack_from(data, start)
        start += _SECTION.size + length
        sections[tag] = data[start - length : start]
    return sections
