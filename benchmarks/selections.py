"""The suites of `operators.py` for the indexer and top-k."""

import functools

import torch

from attending import E4M3, normal
from selecting import assert_scores, assert_top_k, paged_cache, problem, through
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

HEADS, DIM, PAGE, CHOSEN = 64, 128, 64, 2048


def cublas_flops_per_microsecond(side=8192):
    """With one scale for each FP8 tensor."""
    one = torch.ones(())

    def multiply(a, b):
        return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)

    rotation = rotate(lambda: [normal(side, side, dtype=E4M3) for _ in "ab"])
    return 2 * side**3 / rotation_microseconds(multiply, rotation)


def time_prefill(queries, keys, causal):
    """Our time, and the work on the keys that count."""
    q, k, weights = problem(queries, keys, HEADS, DIM)
    ends = keys - causal * torch.arange(queries, dtype=torch.int32).flip(0)
    call = functools.partial(ops.index_scores, ends=ends)
    for rows in (slice(0, 4), slice(-4, None)):
        assert_scores(call(q, k, weights)[rows], q[rows], k, weights[rows], ends=ends[rows])
    return rotation_microseconds(call, [(q, k, weights)] * 2), 2 * HEADS * DIM * int(ends.sum())


def indexer():
    peer = cublas_flops_per_microsecond()
    for case in [(4096, 32768, False), (4096, 32768, True), (2048, 8192, True), (128, 65536, True)]:
        taken, flops = time_prefill(*case)
        yield case, taken, {"cuBLAS's FP8 rate": flops / taken / peer}


def time_decode(batch, queries, keys):
    q, _, weights = problem(queries, 0, HEADS, DIM, (batch,))
    table = torch.randperm(batch * keys // PAGE, dtype=torch.int32).view(batch, -1)
    rotation = rotate(lambda: paged_cache(table.numel(), PAGE, DIM))

    def call(*k):
        return ops.index_scores(q, k, weights, page_table=table)

    scores, last = call(*rotation[0]), tuple(through(table[-1:], x) for x in rotation[0])
    assert_scores(scores[-1:], q[-1:], last, weights[-1:])
    taken = rotation_microseconds(call, rotation)
    moved = scores.nbytes + sum(x.nbytes for x in rotation[0])
    return taken, {"the memory limit": moved / H100_BYTES_PER_MICROSECOND / taken}


def indexer_paged():
    for case in [(64, 1, 32768), (64, 2, 32768), (1, 1, 131072)]:
        yield case, *time_decode(*case)


def time_top_k(rows, keys):
    rotation = rotate(lambda: [torch.randn(rows, keys)])
    [scores] = rotation[0]
    assert_top_k(ops.top_k(scores, CHOSEN)[-8:], scores[-8:], CHOSEN)
    taken = rotation_microseconds(lambda x: ops.top_k(x, CHOSEN), rotation)
    peer = rotation_microseconds(lambda x: x.topk(CHOSEN, sorted=False), rotation)
    return taken, {"torch.topk": peer / taken}


def top_k():
    for case in [(64, 32768), (64, 8192), (1, 131072), (64, 131072), (4096, 32768)]:
        yield case, *time_top_k(*case)


SUITES = [indexer, indexer_paged, top_k]
