"""The cases, and the line that holds each one's fault."""

from dataclasses import dataclass, field
from pathlib import Path

import equiv

CORPUS = Path(__file__).parents[2] / "tests/corpus"
HOSTS = Path(__file__).with_name("hosts.py")
SETTINGS = ("alone", "conformer", "gated")
FRAME = {"shape": [1, 1, 16]}
TORCHSCRIPT = {"use": "onnxruntime", "exporter": "torchscript"}
BACKENDS = {"ncnn": {}, "onnxruntime": {}, "torchscript": TORCHSCRIPT}


@dataclass(frozen=True)
class Fault:
    name: str
    backend: str
    text: str
    """What the faulty line holds, and no other line of its module."""
    state: dict = field(default_factory=dict)
    chunks: tuple = (8, 8, 8)

    def case(self, setting):
        """The case, its backend and its schedule."""
        if setting != "alone":
            return self._buried(setting), self.backend, "stream"
        (path,) = CORPUS.glob(f"*/{self.name}.case.yaml")
        case = equiv.load_case(path)
        (backend,) = case.backends.keys() - {"torch"}
        return case, backend, "explore" if path.parent.name == "latent" else None

    def _buried(self, block):
        caches = {f"cache{number}": {"shape": [1, 16, 2]} for number in range(5)}
        return equiv.Case(
            model={"factory": f"{HOSTS}:Host", "args": [block, self.name.title().replace("_", "")]},
            inputs={"x": {"shape": [1, "time", 10]}},
            state=caches | self.state,
            schedules={"stream": {"chunks": list(self.chunks)}},
            backends={self.backend: BACKENDS[self.backend]},
        )


FAULTS = (
    Fault("circular_pad", "ncnn", "F.pad("),
    Fault("cube", "ncnn", "**3"),
    Fault("growing_cache", "ncnn", "seen[:, -", {"kept": {"shape": [1, 2, 16]}}),
    Fault("int_floor_divide", "torchscript", "// 3", {"offsets": FRAME | {"dtype": "int64", "range": [-9, 9]}}),
    Fault("leaky_integrator", "onnxruntime", "0.999995", {"level": FRAME}, (8,) * 200),
    Fault("phase_accumulator", "ncnn", "% 1.0", {"phase": FRAME}, (8,) * 6),
    Fault("sum_pool", "onnxruntime", "divisor_override"),
    Fault("traced_chunk_length", "ncnn", "/ int(", chunks=(8, 8, 3)),
    Fault("traced_offset", "torchscript", "int(offset)", {"offset": {"shape": [1], "dtype": "int64"}}),
    Fault("transposed_mat_vec", "onnxruntime", ".t() @"),
    Fault("adaptive_pool", "onnxruntime", "adaptive_avg_pool1d", chunks=(8, 8, 12)),
    Fault("bool_mask_attention", "onnxruntime", "scaled_dot_product_attention"),
    Fault("default_rms_norm", "ncnn", "self.norm("),
    Fault("log_power", "onnxruntime", "1e-10"),
    Fault("log_softmax", "ncnn", "F.log_softmax("),
)
