"""The operator library. Each operator runs where its tensors are: on a GPU or the CPU."""

from tilewright.ops.ahead import forbid_compiling, precompile
from tilewright.ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from tilewright.ops.products import PreparedWeight, linear, matmul, prepare_weight
from tilewright.ops.quantizers import (
    quantize,
    quantize_in_place,
    rms_norm_quantize,
    swiglu_quantize,
)

__all__ = [
    "PreparedWeight", "forbid_compiling", "layer_norm", "layer_norm_backward", "linear", "matmul",
    "precompile", "prepare_weight", "quantize", "quantize_in_place", "rms_norm",
    "rms_norm_backward", "rms_norm_quantize", "swiglu_quantize",
]  # fmt: skip
