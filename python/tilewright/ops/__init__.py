"""The operator library. Each operator runs where its tensors are: on a GPU or the CPU."""

from tilewright.ops.ahead import precompile
from tilewright.ops.attentions import attention, attention_backward
from tilewright.ops.engrams import (
    engram_conv,
    engram_conv_backward,
    engram_decode,
    engram_gate,
    engram_gate_backward,
)
from tilewright.ops.experts import combine, moe, permute, route
from tilewright.ops.hyper_connections import (
    hc_split_sinkhorn,
    hc_split_sinkhorn_backward,
    mhc_post,
    mhc_post_backward,
    mhc_pre,
    mhc_pre_backward,
)
from tilewright.ops.latents import (
    latent_attention,
    sparse_attention,
    sparse_attention_backward,
    sparse_decode,
)
from tilewright.ops.norms import layer_norm, layer_norm_backward, rms_norm, rms_norm_backward
from tilewright.ops.products import grouped_linear, linear, matmul
from tilewright.ops.quantizers import (
    quantize,
    quantize_in_place,
    rms_norm_quantize,
    swiglu,
    swiglu_quantize,
)
from tilewright.ops.selections import index_scores, top_k
from tilewright.ops.tokens import embedding, rope, sample, write_cache
from tilewright.ops.weights import PreparedWeight, prepare_weight

__all__ = [
    "PreparedWeight", "attention", "attention_backward", "combine", "embedding", "engram_conv",
    "engram_conv_backward", "engram_decode", "engram_gate", "engram_gate_backward",
    "grouped_linear", "hc_split_sinkhorn", "hc_split_sinkhorn_backward",
    "index_scores", "latent_attention", "layer_norm", "layer_norm_backward", "linear", "matmul",
    "mhc_post", "mhc_post_backward", "mhc_pre", "mhc_pre_backward", "moe", "permute", "precompile",
    "prepare_weight", "quantize", "quantize_in_place", "rms_norm", "rms_norm_backward",
    "rms_norm_quantize", "rope", "route", "sample", "sparse_attention", "sparse_attention_backward",
    "sparse_decode", "swiglu", "swiglu_quantize", "top_k", "write_cache",
]  # fmt: skip
