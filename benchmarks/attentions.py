"""The suites of `operators.py` for attention."""

import itertools

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from attending import E4M3, assert_attention, inputs, normal, relative_error
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

HEADS = 16
# FlashAttention-3 is in no registry. By batch, length and mask, these are the microseconds of
# cuDNN, and its own (at commit 0251105a) in bf16 and FP8, from one run on an H100 SXM by this
# method. cuDNN is timed again as a control.
FLASH_3 = {
    (16, 1024, False): (223.4, 215.1, 178.8), (16, 1024, True): (156.3, 151.5, 137.5),
    (4, 4096, False): (806.5, 751.3, 581.6), (4, 4096, True): (475.6, 398.8, 323.0),
    (1, 16384, False): (3392.6, 2920.5, 2335.7), (1, 16384, True): (1724.6, 1445.8, 1095.5),
}  # fmt: skip
OTHER_HEADS = list(itertools.product([(64, 64), (256, 256)], (False, True)))


def cudnn(q, k, v, causal):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        by_head = [x.transpose(1, 2) for x in (q, k, v)]
        return F.scaled_dot_product_attention(*by_head, is_causal=causal).transpose(1, 2)


def check(q, k, v, causal):
    rows = torch.cat([torch.tensor([0, q.shape[1] - 1]), torch.randint(q.shape[1], (14,))])
    out, lse = ops.attention(q, k, v, causal=causal, return_lse=True)
    assert_attention(out[-1], lse[-1], q[-1], k[-1], v[-1], causal=causal, rows=rows)


def time_forward(batch, length, causal, dim=128, value_dim=None, dtype=torch.bfloat16):
    """Our time, and cuDNN's in bf16."""

    def make(dtype):
        return rotate(lambda: inputs(batch, length, length, HEADS, HEADS, dim, dtype, value_dim))

    rotation = make(dtype)
    check(*rotation[0], causal)
    taken = rotation_microseconds(lambda *qkv: ops.attention(*qkv, causal=causal), rotation)
    return taken, rotation_microseconds(lambda *qkv: cudnn(*qkv, causal), make(torch.bfloat16))


def against_flash_3(dtype):
    for case, (their_control, *theirs) in FLASH_3.items():
        taken, control = time_forward(*case, dtype=dtype)
        ratio = theirs[dtype == E4M3] / taken
        ratios = {"FA3": ratio * control / their_control, "FA3 unscaled": ratio}
        yield case, taken, ratios | {"cuDNN bf16": control / taken}


def attention():
    return against_flash_3(torch.bfloat16)


def attention_fp8():
    return against_flash_3(E4M3)


def attention_heads():
    for dims, causal in OTHER_HEADS:
        taken, peer = time_forward(4, 4096, causal, *dims)
        yield (dims[0], causal), taken, {"cuDNN": peer / taken}


def time_backward(batch, length, causal, dim=128):
    def make():
        q, k, v = inputs(batch, length, length, HEADS, HEADS, dim)
        return [normal(*q.shape), q, k, v, *ops.attention(q, k, v, causal=causal, return_lse=True)]

    def both_passes(d_out, q, k, v, *_):
        qkv = [x.detach().requires_grad_() for x in (q, k, v)]
        return torch.autograd.grad(cudnn(*qkv, causal), qkv, d_out)

    def ours(*given):
        return ops.attention_backward(*given, causal=causal)

    rotation = rotate(make)
    for own, theirs in zip(ours(*rotation[0]), both_passes(*rotation[0]), strict=True):
        assert relative_error(own, theirs.double()) < 2**-7
    taken = rotation_microseconds(ours, rotation)
    forward = rotation_microseconds(lambda _, q, k, v, *__: cudnn(q, k, v, causal), rotation)
    peer = rotation_microseconds(both_passes, rotation) - forward
    return (batch, length, dim, causal), taken, {"cuDNN": peer / taken}


def attention_backward():
    return (time_backward(*case) for case in FLASH_3)


def attention_backward_heads():
    return (time_backward(4, 4096, causal, dims[0]) for dims, causal in OTHER_HEADS)


def time_decode(batch, keys, page, dtype, cache):
    q, pages = normal(batch, 1, 32, 128, dtype=dtype), batch * keys // page
    k, v = (torch.randn(pages, page, 8, 128, dtype=torch.bfloat16).to(cache) for _ in "kv")
    table = torch.randperm(pages, dtype=torch.int32).view(batch, -1)
    lengths = torch.full((batch,), keys, dtype=torch.int32)

    def call(k, v):
        return ops.attention(q, k, v, key_lengths=lengths, page_table=table, return_lse=True)

    last = [x.view(torch.uint8)[table[-1]].view(cache).flatten(0, 1) for x in (k, v)]
    assert_attention(*[x[-1] for x in call(k, v)], q[-1], *last)
    taken = rotation_microseconds(call, [(k, v)] * 2)
    return taken, {"the memory limit": (k.nbytes + v.nbytes) / H100_BYTES_PER_MICROSECOND / taken}


def decode_cases(*types):
    for (batch, keys), page in itertools.product([(64, 8192), (1, 131072)], (16, 256)):
        yield (batch, keys, page), *time_decode(batch, keys, page, *types)


def paged():
    return decode_cases(torch.bfloat16, torch.bfloat16)


def paged_fp8():
    return decode_cases(E4M3, E4M3)


def paged_fp8_cache():
    return decode_cases(torch.bfloat16, E4M3)


SUITES = [
    attention, attention_fp8, attention_heads, attention_backward, attention_backward_heads, paged,
    paged_fp8, paged_fp8_cache,
]  # fmt: skip
