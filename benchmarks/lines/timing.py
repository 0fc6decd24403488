"""Telling a diagnosis's time from its check's."""

import time
from unittest import mock

import equiv
from equiv.diagnose import diagnose_mismatch


def timed_check(*arguments, **settings):
    """The result of an uncached check, the seconds that it took, and those of its diagnosis."""
    spent = []

    def clocked(*given):
        started = time.perf_counter()
        diagnosis = diagnose_mismatch(*given)
        spent.append(time.perf_counter() - started)
        return diagnosis

    with mock.patch("equiv.diagnose.diagnose_mismatch", clocked):
        result = equiv.check(*arguments, **settings)
    return result, result.seconds - sum(spent), sum(spent)
