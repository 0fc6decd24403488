"""Passes that would mean nothing, tensors in any order, and shapes that rounding decides."""

import numpy as np
import pytest
from pydantic import ValidationError

from equiv.case.schema import Valid
from equiv.compare import Comparison, ComparisonResult
from equiv.compare.limits import Floor
from equiv.records.errors import CaseError
from equiv.records.tensors import Step
from equiv.records.tolerance import Tolerance

EMPTY, SOME = np.zeros((1, 0)), np.array([[1.0, 2.0]])


def compare(expected, actual=None, floor=1e-6, valid=(), **stated):
    """Of one step. `expected` is one tensor, or several by name."""
    expected = expected if isinstance(expected, dict) else {"y": np.asarray(expected)}
    actual = expected if actual is None else expected | {"y": np.asarray(actual)}
    roles = dict.fromkeys(expected, "output")
    comparison = Comparison(roles, {"y": Tolerance(**stated)}, "float32", 1, dict(valid))
    floors = dict.fromkeys(expected, Floor(np.array([floor])).pack())
    comparison.add(Step({"length": np.array(2), "none": np.array(0)}, expected, {"float32": floors}), actual)
    return ComparisonResult.of(comparison)


@pytest.mark.parametrize(("y", "valid"), [(EMPTY, {}), (SOME, {"y": Valid(length="none")})])
def test_nothing_compared_is_no_pass_alone_and_a_warning_among_others(y, valid):
    alone, among = compare({"y": y}, valid=valid), compare({"y": y, "z": SOME}, valid=valid)
    assert (alone.verdict, among.verdict) == ("unjudged", "pass")
    assert "no element was compared" in alone.unjudged[0]
    assert [warning[:30] for warning in among.warnings] == ["no element of 'y' was compared"]


def test_elements_where_none_are_expected_are_a_mismatch():
    assert compare(EMPTY, SOME).verdict == "mismatch"


@pytest.mark.parametrize(("values", "warned"), [([0.1, 0.4], True), ([0.6, 0.9], True), ([0.1, 0.9], False)])
def test_a_threshold_that_is_never_crossed_gets_a_warning(values, warned):
    assert ["never crosses" in warning for warning in compare(values, threshold=0.5).warnings] == [True] * warned


@pytest.mark.parametrize("stated", [{"argmax": True}, {"topk": 2}, {"threshold": 0.5}])
@pytest.mark.parametrize("floor", [1.1, 50])
def test_a_wide_floor_is_no_tie(stated, floor):
    values = np.array([[-0.5, 1.5, 0.0, 1.0]])
    assert compare(values, 1 - values, floor, **stated).verdict == "unjudged"
    assert compare(values, values + 0.1, floor, **stated).verdict == "pass"
    assert compare(values, 1 - values, floor, tie=0.1, **stated).verdict == "mismatch"


def test_a_narrow_floor_is_a_tie():
    assert compare([0.0, 5.0, 4.999], [0.0, 4.999, 5.0], 0.01, argmax=True).verdict == "pass"


@pytest.mark.parametrize("mask", [-1e4, -9984, -65504, -1e9, -np.inf])
@pytest.mark.parametrize("stated", [{"snr": 30}, {"cosine": 0.99}])
def test_a_mask_carries_no_budget(mask, stated):
    assert compare([mask, 1.0, 2.0], [mask, -2.0, 1.0], **stated).verdict == "mismatch"
    assert compare([mask, 1.0, 2.0], [mask, 1.0, 2.001], **stated).verdict == "pass"
    assert compare([mask, 1.0, 2.0], [0.0, 1.0, 2.0], **stated).verdict == "mismatch"


def test_loud_samples_are_no_masks():
    assert compare([-2e4, 2e3], [-2e4, 2e3 + 100], snr=40).verdict == "pass"


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.complex64])
@pytest.mark.parametrize(("shape", "axis"), [((9,), -1), ((1, 9), -1), ((9, 4), 0), ((1, 9, 4), 1), ((1, 4, 9), 2)])
def test_slices_may_come_in_any_order_and_nothing_else_may_change(shape, axis, dtype):
    random = np.random.default_rng(0)
    values = random.permutation(np.prod(shape)).reshape(shape).astype(dtype)
    shuffled = np.take(values, np.roll(np.arange(9), 2), axis)
    assert compare(values, shuffled, unordered=True, axis=axis).verdict == "pass"
    assert "unordered: true" in compare(values, shuffled).tensors[0].problem

    doubled = np.take(values, [0, 0, *range(2, 9)], axis)
    assert compare(values, doubled, unordered=True, axis=axis).verdict == "mismatch"
    assert "unordered" not in compare(values, doubled).tensors[0].problem


def test_a_slice_stays_whole():
    boxes = np.array([[0.0, 1.0], [2.0, 3.0]])
    assert compare(boxes, [[0.0, 3.0], [2.0, 1.0]], unordered=True, axis=0).verdict == "mismatch"


def test_rows_pair_up_though_rounding_changes_how_they_sort():
    boxes = np.array([[1.0, 5.0], [1.0 + 1e-7, 9.0]])
    assert compare(boxes, [[1.0, 9.0], [1.0 + 1e-7, 5.0]], unordered=True, axis=0).verdict == "pass"


def test_each_item_of_a_batch_has_its_own_order_within_its_valid_part():
    ids, keys = np.array([[1, 2, 3], [4, 5, 6]]), {"unordered": True, "valid": {"y": Valid(length="length")}}
    assert compare(ids, [[2, 1, 0], [4, 5, 0]], **keys).verdict == "pass"
    assert compare(ids, [[3, 1, 2], [4, 5, 6]], **keys).verdict == "mismatch"
    assert compare(ids, [[4, 5, 6], [1, 2, 3]], **keys).verdict == "mismatch"


def test_unordered_with_keys_that_do_not_fit_is_a_mistake():
    with pytest.raises(CaseError, match="correct 'axis'"):
        compare(SOME, unordered=True, axis=2)
    with pytest.raises(ValidationError, match="choose by position"):
        Tolerance(unordered=True, argmax=True)


def test_a_complex_tensor_is_cut_along_its_own_axis():
    values = np.array([[1 + 1j, 2 + 2j, 3 + 3j]], np.complex64)
    valid = {"y": Valid(length="length", axis=-1)}
    assert compare(values, values * [1, 1, 0], valid=valid).verdict == "pass"
    assert compare(values, values * [1, 0, 1], valid=valid).verdict == "mismatch"
