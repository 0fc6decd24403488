from pathlib import Path

import pytest

import equiv

MODELS = Path(__file__).with_name("diagnosed_models.py")


@pytest.fixture
def model():
    return lambda name, **args: {"factory": f"{MODELS}:{name}", "args": args}


@pytest.fixture
def failure(model):
    """Check a model that must fail. Inputs and state are given by their shapes."""

    def check(name, backend="onnxruntime", options=None, inputs=None, state=None, timeout=600, **keys):
        options = ({"exporter": "torchscript"} if backend == "onnxruntime" else {}) | (options or {})
        case = equiv.Case(
            model=model(name) if isinstance(name, str) else name,
            inputs={key: {"shape": shape} for key, shape in (inputs or {"x": [1, 4]}).items()},
            state={key: {"shape": shape} for key, shape in (state or {}).items()},
            backends={backend: options},
            **keys,
        )
        result = equiv.check(case, backend, timeout=timeout)
        if result.verdict == "skipped":
            pytest.skip(result.message)
        assert result.failed
        return result

    return check
