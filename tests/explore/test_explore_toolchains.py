"""Faults that the toolchain versions in constraints.txt really have, and that ordinary input does not show."""

from pathlib import Path

import pytest

import equiv

pytestmark = pytest.mark.slow

MODELS = Path(__file__).parents[1] / "corpus/models.py"
MASK = {"shape": [1, 1, 16, 16], "dtype": "bool"}


@pytest.mark.parametrize(
    ("model", "backend", "inputs", "shrunk"),
    [
        ("LogPower", "onnxruntime", {"x": {"shape": [1, 3, 8]}}, "'x' is 0 throughout"),
        ("BoolMaskAttention", "onnxruntime", {"x": {"shape": [1, 2, 16, 8]}, "mask": MASK}, "is false throughout"),
        ("DefaultRmsNorm", "ncnn", {"x": {"shape": [1, 3, 16]}}, "'x' is 0 throughout"),
        ("LogSoftmax", "ncnn", {"x": {"shape": [1, 3, 8]}}, "'x' is loud noise"),
    ],
)
def test_a_latent_fault_is_found_and_shrunk(model, backend, inputs, shrunk):
    result = equiv.check(equiv.Case(model=f"{MODELS}:{model}", inputs=inputs), backend, "explore", diagnose=False)
    assert (result.verdict, result.steps) == ("mismatch", 1)
    assert shrunk in result.message
