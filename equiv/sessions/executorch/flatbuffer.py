"""Just enough of FlatBuffers to read a few fields. A field goes by its position in its table's schema."""

import struct
from dataclasses import dataclass


@dataclass(frozen=True)
class Table:
    data: memoryview
    start: int

    @classmethod
    def root(cls, data: memoryview) -> "Table":
        return cls(data, _read(data, "I", 0))

    def number(self, field: int, code: str) -> int:
        """`code` is one of the `struct` module's. An absent number is 0."""
        place = self._place(field)
        return _read(self.data, code, place) if place else 0

    def numbers(self, field: int, code: str) -> list[int]:
        return [_read(self.data, code, place) for place in self._elements(field, struct.calcsize(code))]

    def blob(self, field: int) -> memoryview:
        places = self._elements(field, 1)
        return self.data[places.start : places.stop]

    def text(self, field: int) -> str:
        return bytes(self.blob(field)).decode(errors="replace")

    def table(self, field: int) -> "Table":
        return Table(self.data, self._follow(self._place(field)))

    def tables(self, field: int) -> list["Table"]:
        return [Table(self.data, self._follow(place)) for place in self._elements(field, 4)]

    def _place(self, field: int) -> int:
        """Where the field lies, or 0."""
        directory = self.start - _read(self.data, "i", self.start)
        entry = 4 + 2 * field
        offset = _read(self.data, "H", directory + entry) if entry < _read(self.data, "H", directory) else 0
        return self.start + offset if offset else 0

    def _follow(self, place: int) -> int:
        return place + _read(self.data, "I", place)

    def _elements(self, field: int, size: int) -> range:
        if not (place := self._place(field)):
            return range(0)
        vector = self._follow(place)
        return range(vector + 4, vector + 4 + size * _read(self.data, "I", vector), size)


def _read(data: memoryview, code: str, place: int) -> int:
    return int(struct.unpack_from(f"<{code}", data, place)[0])
