"""The adapter to Apple's runtime. Off macOS, all of it runs but coremltools' compiled proxy, which is stood in for."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from coreml_support import (
    Flat,
    assert_same,
    ct,
    in_pytorch,
    normal,
    program_of,
    ready_made,
    save,
    save_accumulator,
    session_of,
)

from equiv.backends.coreml import CoreML, CoreMLProgram
from equiv.backends.coreml.mil import Interpreter
from equiv.backends.coreml.package import Package
from equiv.records.errors import EquivError


def accepted(value):
    """What the compiled code takes."""
    if value.dtype.name not in ("float32", "float64", "int32") or not value.ndim:
        raise RuntimeError("value type not convertible")
    assert value.flags.writeable
    assert value.flags.c_contiguous
    return value


class StateProxy(dict):
    read_state = dict.__getitem__

    def write_state(self, name, value):
        self[name] = accepted(value)


class ModelProxy:
    newState = StateProxy

    def __init__(self, path, compute_units, *others):
        self.compute_units = compute_units
        self.package = Package.read(Path(path))
        self.interpreter = Interpreter(self.package.function())

    @staticmethod
    def maximum_supported_specification_version():
        return ct.target.iOS18

    def predict(self, inputs, state):
        state = {} if state is None else state
        tensors = {name: self.tensor(self.package.inputs[name].colours, value) for name, value in inputs.items()}
        outputs, after = self.interpreter.predict(tensors, state)
        state.update(after)
        return outputs

    @staticmethod
    def tensor(colours, value):
        if not colours:
            return accepted(value)
        bands = colours if colours in ("RGB", "BGR") else [0]
        return np.float32([[np.asarray(value.getchannel(band)) for band in bands]])


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setattr(ct.models.model, "_MLModelProxy", ModelProxy)
    monkeypatch.setattr(ct.models.model, "_is_macos", lambda: True)
    monkeypatch.setattr(ct.models.model, "_macos_version", lambda: (15, 0))


@pytest.fixture
def runtime(request):
    if sys.platform != "darwin":
        request.getfixturevalue("stand_in")


def negation():
    return program_of(torch.neg, {"x": normal(2)})


@pytest.mark.usefixtures("runtime")
def test_every_kind_of_tensor_crosses_the_boundary(tmp_path):
    def function(x, count, flags):
        return x * count, count + 1, ~flags, x

    feed = {"x": normal(3, 2).T[::-1], "count": np.array(3), "flags": np.array([True, False])}
    feed["x"].flags.writeable = False
    given = dict(feed)
    assert_same(session_of(program_of(function, feed), tmp_path, backend=CoreML).run(feed), in_pytorch(function, feed))
    assert all(feed[name] is value for name, value in given.items())


@pytest.mark.usefixtures("runtime")
def test_state_is_written_before_the_call_and_read_after(tmp_path):
    if sys.platform == "darwin" and ct.utils._macos_version() < (15, 0):
        pytest.skip("state objects need macOS 15")
    session = ready_made(save_accumulator(tmp_path), backend=CoreML)
    first = session.run({"x": np.float32([1, 2]), "total": np.float32([10, 20])})
    second = session.run({"x": np.float32([1, 1]), "total": np.float32([0, 5])})
    assert_same(first, {"y": np.float32([22, 44]), "next_total": np.float32([11, 22])})
    assert_same(second, {"y": np.float32([2, 12]), "next_total": np.float32([1, 6])})


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize(("options", "units"), [({}, "CPU_ONLY"), ({"compute_units": "Cpu_And_NE"}, "CPU_AND_NE")])
def test_compute_units_reach_the_runtime(options, units, tmp_path):
    session = session_of(negation(), tmp_path, backend=CoreML, **options)
    assert session.engine.model.__proxy__.compute_units == units


@pytest.mark.usefixtures("stand_in")
def test_a_model_that_does_not_compile_fails_at_load(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("Error compiling model")

    monkeypatch.setattr(ModelProxy, "__init__", refuse)
    with pytest.raises(EquivError, match=r"Core ML cannot load .*Error compiling model"):
        session_of(negation(), tmp_path, backend=CoreML)


@pytest.mark.usefixtures("stand_in")
def test_a_model_too_new_for_the_system_fails_at_load(tmp_path):
    with pytest.raises(EquivError, match="lower 'deployment_target'"):
        session_of(negation(), tmp_path, backend=CoreML, deployment_target="iOS26")


@pytest.mark.parametrize(
    ("platform", "available"), [("darwin", [CoreML, CoreMLProgram]), ("linux", [CoreMLProgram]), ("win32", [])]
)
def test_where_each_backend_is_available(platform, available, monkeypatch):
    monkeypatch.setattr(sys, "platform", platform)
    assert [backend for backend in (CoreML, CoreMLProgram) if backend.unavailable() is None] == available


@pytest.mark.usefixtures("runtime")
@pytest.mark.filterwarnings("ignore:`torch.jit.trace")
@pytest.mark.parametrize(("colours", "order"), [("RGB", [0, 1, 2]), ("BGR", [2, 1, 0]), ("GRAYSCALE", [0])])
def test_an_image_gets_its_scale_bias_and_channel_order(tmp_path, colours, order):
    bias = [-1.0, -2.0, -3.0][: len(order)]
    shape = (1, len(order), ct.RangeDim(2, 8, 4), 5)
    image = ct.ImageType("x", shape, 0.5, bias if len(bias) > 1 else bias[0], ct.colorlayout[colours])
    traced = torch.jit.trace(Flat(torch.neg).eval(), torch.zeros(1, len(order), 4, 5))
    path = save(traced, tmp_path, inputs=[image], outputs=[ct.TensorType("y")], compute_precision=ct.precision.FLOAT32)
    pixels = np.random.default_rng(0).integers(0, 256, (1, len(order), 3, 5)).astype(np.float32)
    expected = -(pixels[:, order] * 0.5 + np.float32(bias)[:, None, None])
    for backend in (CoreMLProgram, CoreML):
        session = ready_made(path, backend=backend)
        assert session.inputs["x"].shape == (1, len(order), None, 5)
        assert_same(session.run({"x": pixels}), {"y": expected})
        with pytest.raises(EquivError, match="the RGB picture, 0 to 255"):
            session.run({"x": pixels / 127.5 - 1})
    with pytest.raises(EquivError, match="whole numbers"):
        session.run({"x": pixels / 255})
