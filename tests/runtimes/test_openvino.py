from equiv.testing import BackendContract


class TestContract(BackendContract):
    backend = "openvino"
