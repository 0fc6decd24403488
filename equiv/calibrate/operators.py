"""Which rule each PyTorch operator follows, and the dispatch mode that applies them."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from equiv.calibrate import rules
from equiv.calibrate.noise import Noise, is_float
from equiv.calibrate.rules import Rule

_EXACT = """
    abs absolute amax amin aminmax cat clamp clamp_max clamp_min clip clone concat concatenate constant_pad_nd contiguous
    copy detach dropout embedding empty empty_like empty_strided eye fill flatten flip full full_like gather hardtanh
    im2col index index_copy index_put index_select item lift_fresh lift_fresh_copy masked_fill masked_scatter
    masked_select max max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices maximum min
    minimum nan_to_num neg new_empty new_full new_ones new_zeros ones ones_like pad pixel_shuffle pixel_unshuffle
    reflection_pad1d reflection_pad2d reflection_pad3d relu relu6 repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d reshape resize roll scalar_tensor scatter select_scatter set slice_scatter stack
    tile tril triu unsafe_chunk unsafe_split upsample_nearest1d upsample_nearest2d upsample_nearest3d where zero zeros
    zeros_like _local_scalar_dense _unsafe_index _unsafe_view complex adaptive_max_pool2d median kthvalue
"""
_JUMPS = """
    angle argmax argmin argsort atan2 bucketize ceil eq fake_quantize_per_channel_affine_cachemask
    fake_quantize_per_tensor_affine_cachemask _fake_quantize_per_tensor_affine_cachemask_tensor_qparams floor
    floor_divide fmod frac ge gt hardshrink heaviside histc le lt ne quantize_per_channel quantize_per_tensor remainder
    round searchsorted sgn sign signbit sort threshold topk trunc
"""


def _rows(args: Sequence[Any]) -> float:
    return math.prod(args[1])


def _inner(operand: int) -> Rule:
    return rules.product(operand, lambda args: args[operand].shape[-1])


_KINDS: dict[str, Rule | None] = {
    _EXACT: None,
    "ceil floor round trunc sign sgn sort topk threshold hardshrink heaviside frac": None,
    "add sub rsub mul div true_divide square sqrt reciprocal leaky_relu _prelu_kernel floor_divide": rules.arithmetic,
    "arange linspace remainder fmod": rules.arithmetic,
    "_to_copy": rules.cast,
    "pow": rules.power,
    "sigmoid hardsigmoid": rules.bounded(0, 1),
    "tanh erf": rules.bounded(-1, 1),
    "softplus erfc": rules.bounded(0),
    "elu celu expm1 log1p log log2 log10 log_sigmoid_forward": rules.bounded(),
    "sin cos": rules.periodic,
    "gelu silu mish hardswish glu": rules.gated,
    "linear matmul mm bmm mv dot": _inner(0),
    "addmm baddbmm addmv addbmm": _inner(1),
    "conv1d conv2d conv3d convolution _convolution": rules.convolution,
    "sum mean nansum prod var std var_mean std_mean linalg_vector_norm norm logsumexp": rules.reduction,
    "avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d": rules.reduction,
    "cumsum": rules.scan,
    "layer_norm native_layer_norm rms_norm": rules.normalization(_rows),
    "group_norm": rules.normalization(lambda args: math.prod(args[0].shape[1:]) / args[1]),
    "instance_norm": rules.normalization(lambda args: math.prod(args[0].shape[2:])),
    "softmax _softmax _safe_softmax": rules.softmax,
    "log_softmax _log_softmax": rules.log_softmax,
    "scaled_dot_product_attention _scaled_dot_product_flash_attention_for_cpu": rules.attention,
    "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell": rules.recurrence,
    "_fft_r2c _fft_c2r _fft_c2c _native_multi_head_attention _transformer_encoder_layer_fwd": rules.fused,
    "mkldnn_rnn_layer _trilinear _cdist_forward _euclidean_dist cumprod logcumsumexp": rules.fused,
}
_RULES = {name: rule for names, rule in _KINDS.items() for name in names.split()}


class _Plan(NamedTuple):
    rule: Rule | None
    composite: bool = False
    jumps: bool = False
    in_place: bool = False


@cache
def _plan(operator: OpOverload) -> _Plan:
    name = operator.overloadpacket.__name__.removesuffix("_")
    jumps = name in _JUMPS.split() or operator._overloadname.endswith("_mode") or name in ("max", "min")
    composite = torch._C._dispatch_has_kernel(operator.name()) and operator.has_kernel_for_dispatch_key(
        torch._C.DispatchKey.CompositeImplicitAutograd
    )
    in_place = operator._schema.is_mutable
    if name in _RULES:
        return _Plan(_RULES[name], jumps=jumps, in_place=in_place)
    if composite and (name == "to" or not operator.is_view):
        return _Plan(None, composite=True)
    if operator.is_view or torch.Tag.inplace_view in operator.tags or not operator._schema.returns:
        return _Plan(None)
    return _Plan(rules.arithmetic if jumps else rules.function, jumps=jumps, in_place=in_place)


class Rounding(TorchDispatchMode):
    """Runs operators as a correct runtime might: each off by a little."""

    def __init__(self, noise: Noise) -> None:
        super().__init__()
        self._noise = noise
        self.jumped = False
        """Whether a float went through an operator that is not continuous."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports torch._dynamo, which takes seconds.

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        rule, composite, jumps, in_place = _plan(func)
        call = partial(func, **kwargs) if kwargs else func
        if jumps and any(map(is_float, args)):
            self.jumped = True
        if rule is None and not composite:
            return call(*args)
        if rule is not None:
            if in_place and rule not in (rules.arithmetic, rules.power):
                rule = rules.overwriting(rule)
            if (result := rule(self._noise, call, args)) is not NotImplemented:
                if rule is rules.cast and is_float(args[0]) and not is_float(result):
                    self.jumped = True
                return result
        with self:
            return func.decompose(*args, **(kwargs or {}))
