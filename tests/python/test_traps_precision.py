"""Narrow types convert by one rule, whether a copy moves them singly, in pairs or in vectors."""

import math

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import HOMES, THREADS, assert_equal, ints, run, small, sweep
from references import E2M1_VALUES

pytestmark = pytest.mark.usefixtures("target")

WIDE = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
NARROW = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]


def values_of(dtype):
    """The value of each code."""
    if dtype == "float4_e2m1fn":
        return torch.tensor([*E2M1_VALUES, *(-value for value in E2M1_VALUES)]).double()
    if dtype in ("int4", "uint4"):
        return ((torch.arange(16) + 8) % 16 - 8 if dtype == "int4" else torch.arange(16)).double()
    return torch.arange(256).byte().view(getattr(torch, dtype)).double()


def pack(codes, dtype):
    if T.dtype(dtype).bits == 4:
        return (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    return codes.byte().view(getattr(torch, dtype))


def unpack(tensor, dtype):
    codes = tensor.view(torch.uint8).long()
    if T.dtype(dtype).bits == 4:
        codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    return values_of(dtype)[codes]


def convert(x, count, source, result, threads, home):
    @tilewright.jit
    def kernel(X: T.Tensor(count, source)):
        Y = T.empty(count, result)
        with T.Kernel(1, threads=threads):
            tile = home(count, result)
            T.copy(X, tile)
            T.copy(tile, Y)
        return Y

    return kernel(x)


def assert_identical(actual, expected):
    assert_equal(actual, expected)
    numbers = ~expected.isnan()
    assert_equal(actual.double().signbit()[numbers], expected.signbit()[numbers])


@sweep(quick=3, cases=30, dtype=[*NARROW, "int4", "uint4"], wide=WIDE, threads=THREADS, home=HOMES)
def test_every_code_widens_to_its_value(dtype, wide, threads, home):
    codes = torch.randperm(512) % len(values_of(dtype))
    result = convert(pack(codes, dtype), 512, dtype, wide, threads, home)
    assert_identical(result, values_of(dtype)[codes])


@sweep(quick=3, cases=30, dtype=NARROW, wide=WIDE, threads=THREADS, home=HOMES, count=[1024, 1026])
def test_narrowing_rounds_once_to_even_and_saturates(dtype, wide, threads, home, count):
    """The inputs are the ties between neighbouring codes, and the nearest numbers to each tie."""
    table = values_of(dtype)
    grid = table[: len(table) // 2]
    grid = grid[grid.isfinite()]
    ties = ((grid[1:] + grid[:-1]) / 2).to(wide)
    near = [ties.nextafter(ties * factor) for factor in (0, 2)]
    beyond = torch.tensor([0, 500, 6e4, math.inf, math.nan][: 4 if len(grid) == 8 else 5]).to(wide)
    x = torch.cat([ties, *near, beyond])
    x = torch.cat([x, -x]).repeat(count)[:count]

    distance = (x.double().abs().clamp(max=grid[-1])[:, None] - grid).abs()
    nearest = distance == distance.amin(1, keepdim=True)
    code = (nearest * (2 - torch.arange(len(grid)) % 2)).argmax(1)
    expected = grid[code].copysign(x.double()).where(~x.isnan(), math.nan)
    assert_identical(unpack(convert(x, count, wide, dtype, threads, home), dtype), expected)


@sweep(dtype=["bfloat16", "float16", *NARROW[:2]], threads=THREADS, home=HOMES)
def test_a_nan_with_any_payload_stays_a_nan(dtype, threads, home):
    payloads = 1 << torch.arange(64) % 23
    x = (payloads | 0x7F800000 | torch.arange(64) % 2 << 31).int().view(torch.float32)
    assert convert(x, 64, "float32", dtype, threads, home).float().isnan().all()


@sweep(scope=["global", "shared"], threads=THREADS, dtype=["int4", "float4_e2m1fn"], step=[1, 3])
def test_threads_that_store_halves_of_one_byte_all_take_effect(scope, threads, dtype, step):
    old, new = torch.randint(0, 16, (2, 200))

    @tilewright.jit
    def scatter(Places: T.Tensor(66, "int32"), New: T.Tensor(200, dtype), Y: T.Tensor(200, dtype)):
        with T.Kernel(1, threads=threads):
            place = Y if scope == "global" else T.alloc_shared(200, dtype)
            if scope == "shared":
                T.copy(Y, place)
            for i in T.Parallel(66):
                place[Places[i]] = New[Places[i]]
            if scope == "shared":
                T.copy(place, Y)

    places = torch.randperm(66) * step + 1
    scatter(places.int(), pack(new, dtype), y := pack(old, dtype))
    old[places] = new[places]
    assert_equal(y, pack(old, dtype))


@sweep(size=[4, 30, 256], threads=THREADS, home=HOMES)
def test_a_negative_byte_does_not_spill_into_its_neighbours(size, threads, home):
    x = torch.tensor([-1, 5, -128, 0, 127, 3, -2]).repeat(size)[:size].int()
    assert_equal(convert(x, size, "int32", "int8", threads, home), x)


@sweep(source=[*WIDE, torch.int32], result=[*WIDE, torch.int64], size=[1, 2, 24], threads=THREADS)
def test_copies_and_atomics_convert_values_of_another_type(source, result, size, threads):
    x = small(size, dtype=source) + 3

    @run(x, torch.ones(4, size, dtype=result), threads=threads)
    def converted(X, Y):
        tile = T.alloc_shared(size, source)
        T.copy(X, tile)
        T.copy(tile, Y[0, :])
        T.atomic_add(Y[1, :], tile)
        for i in T.Parallel(size):
            T.copy(X[i], Y[2, i])
            T.atomic_max(Y[3, i], X[i])

    assert_equal(converted, torch.stack([x, x + 1, x, x]))


@sweep(width=[128, 200, 7], threads=[32, 128, 160], fast_math=[False, True], dtype=WIDE[::2])
def test_scales_of_groups_that_are_zero_short_or_just_past_a_power_of_two(
    width, threads, fast_math, dtype
):
    x = (torch.randn(4, width) * 100).to(dtype)
    x[0], x[1], x[1, -1], x[2] = 0, 1, 450, x[2] * 1e-3
    groups = math.ceil(width / 128)

    @run(
        x,
        scales := torch.zeros(4, groups),
        torch.zeros(4, width).to(torch.float8_e4m3fn),
        threads=threads,
        blocks=groups,
        pass_configs={"tl.enable_fast_math": fast_math},
    )
    def result(X, Scales, Y):
        group = T.get_block_binding()
        tile, scale = T.alloc_fragment((4, 128), "float32"), T.alloc_fragment(4, "float32")
        T.copy(X[0, group * 128], tile)
        T.reduce_absmax(tile, scale)
        for i in T.Parallel(4):
            bits = T.reinterpret(T.max(scale[i], 1e-4) / 448, "int32")
            scale[i] = T.reinterpret((bits + 0x7FFFFF) & 0x7F800000, "float32")
            Scales[i, group] = scale[i]
        for i, j in T.Parallel(4, 128):
            Y[i, group * 128 + j] = tile[i, j] / scale[i]

    peaks = torch.stack([part.abs().amax(1) for part in x.double().split(128, 1)], 1)
    assert_equal(scales, (peaks.clamp(min=1e-4) / 448).log2().ceil().exp2())
    assert_equal(result, (x / scales.repeat_interleave(128, 1)[:, :width]).to(result.dtype))


@sweep(threads=[32, 128, 256], stages=[0, 2], fast_math=[False, True], dtype=WIDE[1:3])
def test_masked_keys_and_unused_slots_of_nan_leave_no_trace(threads, stages, fast_math, dtype):
    """Row `i` sees the first `i` keys of a list that is padded with -1, so row 0 sees none."""
    cache, slots = small(50, 32, dtype=dtype), torch.cat([torch.arange(40), ints(-1).repeat(24)])
    cache[40:] = math.nan

    @run(
        cache,
        slots.int(),
        torch.ones(64, 32),
        threads=threads,
        pass_configs={"tl.enable_fast_math": fast_math},
    )
    def result(Cache, Slots, Y):
        values, weights = T.alloc_shared((32, 32), dtype), T.alloc_fragment((64, 32), dtype)
        acc, total = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment(64, "float32")
        T.clear(acc)
        T.clear(total)
        for k in T.Pipelined(2, num_stages=stages):
            for i, j in T.Parallel(32, 32):
                values[i, j] = Cache[Slots[k * 32 + i], j]
            for i, j in T.Parallel(64, 32):
                seen = k * 32 + j < i and Slots[k * 32 + j] >= 0
                weights[i, j] = T.exp2(T.if_then_else(seen, 0.0, -T.infinity("float32")))
            T.reduce_sum(weights, total, clear=False)
            T.gemm(weights, values, acc)
        for i, j in T.Parallel(64, 32):
            Y[i, j] = acc[i, j] / total[i] if total[i] > 0 else 0

    seen = (torch.arange(40) < torch.arange(64)[:, None]).float()
    torch.testing.assert_close(result, seen @ cache[:40].float() / seen.sum(1, True).clamp(min=1))


@sweep(size=[9, 64, 130], threads=THREADS, dtype=WIDE[:3])
def test_equal_scores_give_distinct_indices_in_order(size, threads, dtype):
    scores = torch.stack([torch.ones(size), small(size), torch.full((size,), -math.inf)]).to(dtype)

    @run(scores, torch.zeros(3, 4).int(), threads=threads)
    def result(Scores, Y):
        tile, best = T.alloc_fragment((3, size), dtype), T.alloc_fragment(3, dtype)
        places, first = T.alloc_fragment((3, size), "int32"), T.alloc_fragment(3, "int32")
        T.copy(Scores, tile)
        for k in T.serial(4):
            T.reduce_max(tile, best)
            for i, j in T.Parallel(3, size):
                places[i, j] = j if tile[i, j] == best[i] else size
            T.reduce_min(places, first)
            T.copy(first, Y[:, k])
            for i, j in T.Parallel(3, size):
                if j == first[i]:
                    tile[i, j] = math.nan

    assert_equal(result, scores.sort(descending=True, stable=True).indices[:, :4])
