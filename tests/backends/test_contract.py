from typing import ClassVar

from equiv.testing import BackendContract


class TestPyTorch(BackendContract):
    backend = "torch"
    # With no option at all this would be the reference itself, and the backend would not be used.
    options: ClassVar = {"left": 0}


class TestOnnxRuntimeByDynamo(BackendContract):
    backend = "onnxruntime"


class TestOnnxRuntimeByTorchScript(BackendContract):
    backend = "onnxruntime"
    options: ClassVar = {"exporter": "torchscript"}


class TestNcnn(BackendContract):
    backend = "ncnn"


class TestCoreML(BackendContract):
    backend = "coreml"


class TestCoreMLProgram(BackendContract):
    backend = "coreml-mil"
