"""Naming the tensors of a format that only numbers them."""

from collections.abc import Sequence

from equiv.records.tensors import Port


def by_position(ports: Sequence[Port], numbered: Sequence[str]) -> dict[str, str]:
    """From a session's names to the file's, which are such as `in0`.

    One that the case names keeps its name. The others go by position if the counts agree, or else not at all.
    """
    unnamed = [port.name for port in ports if port.name not in numbered]
    named = {port.name for port in ports} if len(ports) == len(numbered) else set(numbered)
    return {name if name in named else unnamed.pop(0): name for name in numbered}
