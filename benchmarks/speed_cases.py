"""What `speed.py` times: each example at a size that matters, beside its peer."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright
from timing import H100_BYTES_PER_MICROSECOND, device_microseconds

tilewright.install_as_tilelang()
sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import dynamic_gemm
import expert.gemm
import flash_attention
import fp8_linear
import rms_norm
import sparse_attention


@dataclass(frozen=True)
class Case:
    name: str
    kernel: Callable  # From tile sizes, given by keyword.
    tiles: list[dict]  # The first is the default.
    make_inputs: Callable
    check: Callable  # Of the kernel's result and its inputs. Raises if the result is wrong.
    peer: str
    peer_microseconds: Callable
    flops: float = 0
    bytes: float = 0


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def tiles(names, *rows):
    return [dict(zip(names.split(), row, strict=True)) for row in rows]


def check_rows(out, expected, limit=2**-8):
    """By default, no row may be further from the truth than rounding to bfloat16 could put it."""
    error = fp8_linear.worst_row_error(out.flatten(0, -2), expected.flatten(0, -2).float())
    assert error < limit, f"a row has a relative error of {error:.2e}"


def gemm(size, dynamic=False):
    def make_inputs():
        return normal(size, size), normal(size, size)

    def peer():
        call = dynamic_gemm.matmul((size,) * 3) if dynamic else lambda a, b: a @ b.T
        return device_microseconds(call, make_inputs)

    return Case(
        f"{'dynamic' if dynamic else 'gemm'}-{size}",
        partial(dynamic_gemm.matmul, None if dynamic else (size,) * 3),
        tiles(
            "block_m block_n block_k threads stages",
            (128, 256, 64, 256, 4),
            (128, 256, 64, 256, 3),
            (256, 128, 64, 256, 4),
            (128, 128, 64, 128, 3),
        )[: 1 if dynamic else None],
        make_inputs,
        lambda out, a, b: check_rows(out, a.float() @ b.float().T),
        "static" if dynamic else "cuBLAS",
        peer,
        flops=2 * size**3,
    )


def expert_gemm(size):
    return replace(
        gemm(size),
        name=f"expert-{size}",
        kernel=partial(expert.gemm.matmul, size, size, size),
        tiles=tiles("cluster band", (1, 16), (2, 16), (1, 8)),
    )


def attention(causal, batch=4, length=4096, heads=16, dim=128):
    def make_inputs():
        return [normal(batch, length, heads, dim) for _ in "qkv"]

    def cudnn(*qkv):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            heads_first = [t.transpose(1, 2) for t in qkv]
            return F.scaled_dot_product_attention(*heads_first, is_causal=causal)

    def check(out, *qkv):
        # Three roundings to bfloat16: the weights, the output and the reference's output.
        for b in range(batch):
            expected = flash_attention.reference(*(t[b : b + 1] for t in qkv), causal)
            check_rows(out[b : b + 1], expected, limit=3 * 2**-8)

    return Case(
        f"attention-{'causal' if causal else 'full'}",
        partial(flash_attention.flash_attention, batch, length, heads, dim, causal),
        tiles(
            "block_m block_n threads stages",
            (128, 128, 256, 2),
            (192, 128, 384, 2),
            (128, 176, 256, 2),
            (128, 64, 256, 3),
        ),
        make_inputs,
        check,
        "cuDNN",
        partial(device_microseconds, cudnn, make_inputs),
        flops=4 * batch * heads * length**2 * dim / (2 if causal else 1),
    )


def fp8_gemm(size):
    def make_inputs():
        x, w, w_scales = fp8_linear.make_inputs(size, size, size)
        return *fp8_linear.reference_quantize(x), w, w_scales

    def make_peer_inputs():
        a, a_scales, b, b_scales = make_inputs()
        return a, torch.exp2(a_scales.float() - 127).T.contiguous().T, b.T, b_scales.T

    def cublas(a, a_scales, b, b_scales):
        return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16)

    return Case(
        f"fp8-{size}",
        partial(fp8_linear.scaled_matmul, size, size),
        tiles(
            "block_m block_n threads stages",
            (128, 256, 256, 4),
            (128, 128, 256, 4),
            (192, 128, 384, 4),
        ),
        make_inputs,
        lambda out, *inputs: check_rows(out, fp8_linear.reference_matmul(*inputs)),
        "cuBLAS",
        partial(device_microseconds, cublas, make_peer_inputs),
        flops=2 * size**3,
    )


def memory_bound(name, kernel, tiles, make_inputs, check, bytes):
    limit = bytes / H100_BYTES_PER_MICROSECOND
    return Case(name, kernel, tiles, make_inputs, check, "memory", lambda: limit, bytes=bytes)


def norm(rows=16384, width=7168):
    return memory_bound(
        "rms-norm",
        partial(rms_norm.rms_norm, width),
        tiles("block_rows threads", (1, 128), (1, 224), (1, 448), (2, 256)),
        lambda: (normal(rows, width), normal(width)),
        lambda out, *inputs: torch.testing.assert_close(out, rms_norm.reference(*inputs)),
        bytes=4 * rows * width,
    )


def quantize(rows=16384, width=7168):
    def check(out, x):
        for ours, expected in zip(out, fp8_linear.reference_quantize(x), strict=True):
            assert torch.equal(ours.view(torch.uint8), expected.view(torch.uint8)), "bytes differ"

    return memory_bound(
        "quantize",
        partial(fp8_linear.quantize, width),
        tiles(
            "block_rows block_groups threads", (4, 8, 128), (1, 56, 128), (8, 8, 256), (32, 1, 128)
        ),
        lambda: (normal(rows, width),),
        check,
        bytes=rows * width * (3 + 1 / fp8_linear.GROUP),
    )


def sparse(queries=4096, tokens=8192, heads=128, top_k=2048):
    """No peer comes with torch, so the yardstick is cuBLAS doing as much arithmetic."""
    flops = 2 * queries * heads * top_k * (576 + 512)

    def check(out, q, kv, indices):
        expected = sparse_attention.reference(q[:64], kv, indices[:64])
        torch.testing.assert_close(out[:64], expected, rtol=1e-2, atol=1e-2)

    dense = gemm(8192)
    return Case(
        "sparse",
        partial(sparse_attention.sparse_attention, heads, top_k),
        tiles("block_n stages", (64, 2), (32, 3)),
        partial(sparse_attention.make_inputs, queries, tokens, heads, top_k),
        check,
        "cuBLAS rate",
        lambda: dense.peer_microseconds() * flops / dense.flops,
        flops=flops,
    )


CASES = [
    *(gemm(size) for size in (4096, 8192)),
    *(gemm(size, dynamic=True) for size in (4096, 8192)),
    *(expert_gemm(size) for size in (4096, 8192)),
    *(attention(causal) for causal in (False, True)),
    fp8_gemm(4096),
    norm(),
    quantize(),
    sparse(),
]
