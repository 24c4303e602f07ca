"""The meaning of each of the Ascend dialect's tile operations."""

import math
from fractions import Fraction

import pytest
import torch

import tilewright.language as T
from harness import assert_equal, fails, ints, run, run_on_npu, small, sweep

UNARY = {
    "vexp": torch.exp, "vln": torch.log, "vsqrt": torch.sqrt, "vrsqrt": torch.rsqrt,
    "vabs": torch.abs, "vrec": torch.reciprocal, "vrelu": torch.relu, "vsigmoid": torch.sigmoid,
    "vsin": torch.sin, "vcos": torch.cos, "verf": torch.erf, "vtanh": torch.tanh,
}  # fmt: skip
ON_FLOATS = {
    "vadd": torch.add, "vsub": torch.sub, "vmul": torch.mul, "vdiv": torch.div,
    "vmax": torch.maximum, "vmin": torch.minimum, "vpow": torch.pow,
}  # fmt: skip
ON_INTEGERS = ON_FLOATS | {
    "vdiv": lambda a, b: torch.div(a, b, rounding_mode="trunc"), "vand": torch.bitwise_and,
    "vor": torch.bitwise_or, "vxor": torch.bitwise_xor, "vshl": torch.bitwise_left_shift,
    "vshr": torch.bitwise_right_shift,
}  # fmt: skip
MODES = ("rint", "round", "floor", "ceil", "trunc", "odd")


def loaded(tensor):
    tile = T.alloc_ub(tensor.shape, tensor.dtype)
    T.copy(tensor, tile)
    return tile


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_functions_of_one_tile(target, dtype):
    x = (4 * torch.rand(3, 21) - 1).to(dtype)

    @run_on_npu(x, torch.empty(len(UNARY) + 2, 3, 21, dtype=dtype))
    def out(cid, vid, X, Out):
        a, b, spare = loaded(X), T.alloc_ub(X.shape, X.dtype), T.alloc_ub(X.shape, X.dtype)
        for row, name in enumerate(UNARY):
            getattr(T, name)(a, b)
            T.copy(b, Out[row, 0, 0])
        T.vexp2(a, b, spare)
        T.copy(b, Out[-2, :, :])
        T.npuir_log2(a, a, spare)
        T.copy(a, Out[-1, :, :])

    expected = [f(x.double()) for f in (*UNARY.values(), torch.exp2, torch.log2)]
    torch.testing.assert_close(out, torch.stack(expected).to(dtype), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_functions_of_two_tiles_and_of_a_scalar(target, dtype):
    functions = ON_FLOATS if dtype.is_floating_point else ON_INTEGERS
    x, y = torch.randint(-9, 9, (5, 12)).to(dtype), torch.randint(1, 5, (5, 1)).to(dtype)

    @run_on_npu(x, y, torch.empty(len(functions), 3, 5, 12, dtype=dtype))
    def out(cid, vid, X, Y, Out):
        a, b, c = loaded(X), loaded(Y), T.alloc_ub((3, 5, 12), X.dtype)
        for row, name in enumerate(functions):
            for place, other in enumerate((b, 3, b[2, 0])):
                getattr(T, name)(a, other, c[place, :, :])
            T.copy(c, Out[row, :, :, :])

    others = (y, torch.tensor(3, dtype=dtype), y[2, 0])
    expected = [torch.stack([f(x, other) for other in others]) for f in functions.values()]
    torch.testing.assert_close(out, torch.stack(expected))


def test_comparisons_masks_and_ranges(target):
    x = small(4, 10, dtype=torch.float16)
    names = ("eq", "ne", "lt", "le", "gt", "ge")

    @run_on_npu(x, torch.empty(9, 4, 10, dtype=torch.float16))
    def out(cid, vid, X, Out):
        a, b = loaded(X), T.alloc_ub((4, 10), "float16")
        mask, near = T.alloc_ub((4, 10), "bool"), T.alloc_ub((1, 10), "bool")
        for row, name in enumerate(names):
            T.vcmp(a, 1, mask, name)
            T.vcast(mask, b)
            T.copy(b, Out[row, :, :])
        column = T.alloc_ub((1, 10), "int32")
        T.arange(column, [0, 2], cid - 3)
        T.vcmp(column, 6, near, "gt")
        T.vnot(near, near)
        T.vand(mask, near, mask)
        T.vbrc(-T.infinity("float16"), b)
        T.vselect(mask, a, b, b)
        T.copy(b, Out[6, :, :])
        T.vclamp(a, b, -1, a[0:1, :])
        T.copy(b, Out[7, :, :])
        T.arange(b, [10, 1])
        T.copy(b, Out[8, :, :])

    kept = (x >= 1) & (2 * torch.arange(10) - 3 <= 6)
    expected = [getattr(torch, name)(x, 1).half() for name in names]
    expected += [x.masked_fill(~kept, -math.inf), torch.minimum(x.clamp(min=-1), x[0])]
    assert_equal(out, torch.stack([*expected, torch.arange(40).view(4, 10)]))


def test_an_input_is_read_before_its_buffer_is_written(target):
    x = small(6, 300)

    @run_on_npu(x, torch.empty_like(x))
    def out(cid, vid, X, Out):
        a = loaded(X)
        T.vadd(a, a[0:1, :], a)
        T.vmul(a, a[1, 2], a)
        T.copy(a[:, 0 : 299 - cid], a[:, 1 : 300 - cid])
        T.vsub(a, a[:, 7], a)
        T.copy(a, Out)

    y = (x + x[0]) * (x + x[0])[1, 2]
    y = torch.cat([y[:, :1], y[:, :-1]], 1)
    assert_equal(out, y - y[:, 7:8])


@pytest.mark.parametrize("rows", [-2, 0, 3, 9])
def test_a_dynamic_slice_limits_an_operation(target, rows):
    x = small(4, 8)

    @run_on_npu(ints(rows), x, torch.empty_like(x))
    def out(cid, vid, Rows, X, Out):
        a, live = loaded(X), Rows[0]
        T.vadd(a, 10, a[0:live, :])
        T.copy(a, Out)

    assert_equal(out, x + 10 * (torch.arange(4) < rows)[:, None])


def rounded(x, below, above, mode):
    """`below` and `above` are the neighbours of `x`, each with whether it is even."""
    (low, low_is_even), (high, _) = below, above
    if x in (low, high):
        return x
    inner, outer = (low, high) if x > 0 else (high, low)
    even, odd = (low, high) if low_is_even else (high, low)
    lean = 2 * Fraction(x) - Fraction(low) - Fraction(high)
    nearest = None if lean == 0 else high if lean > 0 else low
    ties = {"rint": even, "round": outer}
    if mode in ties:
        return ties[mode] if nearest is None else nearest
    return {"floor": low, "ceil": high, "trunc": inner, "odd": odd}[mode]


def cast_in_each_mode(x, dtype):
    @run_on_npu(x, torch.empty(len(MODES), len(x), dtype=dtype))
    def out(cid, vid, X, Out):
        a, b = loaded(X), T.alloc_ub(X.shape, Out.dtype)
        for row, mode in enumerate(MODES):
            T.vcast(a, b, round_mode=mode)
            T.copy(b, Out[row, :])

    return out


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.int32])
def test_rounding_to_whole_numbers(target, dtype):
    values = [n / 4 for n in range(-15, 16)] + [0.49999997, 300.5, -1e12, 8388607.5]
    x = torch.tensor(values)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)

    def whole(x, mode):
        low = math.floor(x)
        return min(
            max(rounded(x, (low, low % 2 == 0), (low + 1, None), mode), limits.min), limits.max
        )

    expected = [[whole(each, mode) for each in x.tolist()] for mode in MODES]
    assert_equal(cast_in_each_mode(x, dtype), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize(
    ("source", "dtype"),
    [(torch.float32, torch.float16), (torch.float32, torch.bfloat16), (torch.int64, torch.float32)],
)
def test_rounding_to_a_narrower_float(target, source, dtype):
    if source == torch.int64:
        x = torch.tensor([0, 5, 2**24 + 1, 2**24 + 3, 2**60 + 1, 2**60 + 2**36, 2**60 - 1])
    else:
        step = torch.finfo(dtype).eps
        x = torch.tensor([0, 1e-7, 3e-8, 60001.0] + [1 + n * step / 4 for n in range(9)])
    x = torch.cat([x, -x])

    def narrow(x, mode):
        near = torch.tensor(x, dtype=torch.float64, device="cpu").to(dtype)
        other = near.nextafter(near.new_tensor(math.inf if near.item() < x else -math.inf))
        bits = torch.int16 if dtype.itemsize == 2 else torch.int32
        return rounded(x, *sorted((n.item(), n.view(bits) % 2 == 0) for n in (near, other)), mode)

    expected = [[narrow(each, mode) for each in x.tolist()] for mode in MODES]
    assert_equal(cast_in_each_mode(x, dtype), torch.tensor(expected, dtype=torch.float64))


def test_rounding_at_the_ends_of_a_float(target):
    out = cast_in_each_mode(torch.tensor([1e9, -1e9, math.inf, math.nan]), torch.float16)
    inf, most = math.inf, 65504
    ends = [(inf, -inf), (inf, -inf), (most, -inf), (inf, -most), (most, -most), (most, -most)]
    assert_equal(out, torch.tensor([[*pair, inf, math.nan] for pair in ends]))


REDUCTIONS = {
    "sum": torch.sum, "max": torch.amax, "min": torch.amin,
    "abssum": lambda x, *rest: x.abs().sum(*rest), "absmax": lambda x, *rest: x.abs().amax(*rest),
    "prod": lambda x, dims, keep: x.prod(dims[0], keep).prod(dims[-1], keep),
}  # fmt: skip


@sweep(
    quick=6,
    mode=list(REDUCTIONS),
    dims=[[0], [2], [-2], [0, 2]],
    size=[None, [2, 3, 4]],
    clear=[True, False],
)
def test_reduce(target, mode, dims, size, clear):
    x = small(3, 5, 7)
    old = small(*x.sum(dims, True).shape)

    @run_on_npu(ints(0), x, old.clone())
    def out(cid, vid, Zero, X, Out):
        result = loaded(Out)
        T.reduce(loaded(X), result, dims, mode, size and [n + Zero[0] for n in size], clear)
        T.copy(result, Out)

    part = REDUCTIONS[mode](x[:2, :3, :4] if size else x, dims, True)
    corner = tuple(map(slice, part.shape))
    combine = {"sum": torch.add, "max": torch.maximum, "min": torch.minimum, "prod": torch.mul}
    old[corner] = part if clear else combine[mode.removeprefix("abs")](old[corner], part)
    assert_equal(out, old)


def test_a_reduction_of_magnitudes_leaves_them_in_its_source(target):
    x = small(4, 9)

    @run_on_npu(x, torch.empty_like(x))
    def out(cid, vid, X, Out):
        a, peak = loaded(X), T.alloc_ub((4, 1), "float32")
        T.reduce_absmax(a, peak, dim=1)
        T.reduce_sum(a[:, 1:], a[:, 0:1])
        T.vadd(a, peak, a)
        T.copy(a, Out)

    y = x.abs()
    assert_equal(out, torch.cat([y[:, 1:].sum(1, True), y[:, 1:]], 1) + y.amax(1, True))


def test_the_extents_of_a_copy(target):
    x = torch.arange(2 * 6 * 8.0).view(2, 6, 8)

    @run_on_npu(ints(3), x, torch.zeros(6, 6, 8))
    def out(cid, vid, Count, X, Out):
        count, tile, column = Count[0], T.alloc_ub((8, 8), "float32"), T.alloc_ub((8, 1), "float32")
        T.fill(tile, -1)
        T.copy(X[1, 2, 1], tile, size=[count, 5])
        T.copy(tile, Out[0, 0, 0])
        T.copy(X[1, 4, 0], tile)
        T.copy(tile, Out[1, 0:count, :])
        T.copy(X[0, 5, 0], column, size=[1, 8])
        T.copy(column[0:count, :], tile)
        T.store_nz2nd(tile, Out[2, 0, 0], [4, 2])
        T.copy(X[0, :, 3], column)
        T.copy(column, Out[3, 0, 0], size=[6, 1])
        T.load_nd2nz(X[0, 0, 0], tile[2, 2], [2, 2])
        T.vsub(tile, 5, tile)
        T.store_fixpipe(tile[2, 2], Out[4, 1, 1], [2, 2], enable_nz2nd=True, pre_relu_mode="relu")
        T.copy(X[1, 1, 1], Out[5, 2, 2])

    expected = torch.zeros(6, 6, 8)
    expected[0], expected[0, :3, :5], expected[1, :2] = -1, x[1, 2:5, 1:6], x[1, 4:]
    expected[2, :3, 0], expected[2, :2, 1], expected[3, :, 0] = x[0, 5, :3], x[1, 4:, 1], x[0, :, 3]
    expected[4, 1:3, 1:3], expected[5, 2, 2] = (x[0, :2, :2] - 5).relu(), x[1, 1, 1]
    assert_equal(out, expected)


def test_operands_of_other_ranks_than_the_result(target):
    x, y = small(4, 3, 4), small(4, 1)

    @run_on_npu(ints(1), x, y, torch.zeros(6, 4, 4))
    def out(cid, vid, One, X, Y, Out):
        a, column, tile = loaded(X), loaded(Y), T.alloc_ub((4, 4), "float32")
        T.vadd(a[:, 1, :], column, a[:, 1, :])
        T.copy(a[:, 1, :], Out[0, :, :], disable_tma=True)
        T.vcast(column, tile, size=[4, 4])
        T.copy(X[0, 0 : One[0], :], tile)
        T.copy(X[1, 0 : One[0], :], tile[3:4, :])
        T.copy(tile, Out[1, 0, 0])
        T.copy(X[2, 2, 0], column[0, 0], size=[1, 4])
        T.reduce(a[3, :, :], column[0:3, :], dims=[1], reduce_mode="sum", clear=One[0] == 0)
        T.copy(column, Out[2, 0, 0])
        T.arange(Out[3, 1, :], [2])
        whole = T.alloc_ub(4, "int32")
        T.arange(whole, [1])
        T.vcmp(whole, 0.5, Out[4, 0, :], mode="lt")

    expected = torch.zeros(6, 4, 4)
    a = x.clone()
    a[:, 1] += y
    expected[0], expected[1], expected[2, :, 0] = a[:, 1], y, x[2, 2]
    expected[1, 0], expected[1, 3], expected[3, 1] = x[0, 0], x[1, 0], 2 * torch.arange(4)
    expected[2, :3, 0] += a[3].sum(1)
    expected[4, 0, 0] = 1
    assert_equal(out, expected)


def test_a_copy_rounds_to_even_and_a_reshape_copies(target):
    x = torch.arange(-6, 6).view(3, 4) / 2

    @run_on_npu(x, torch.empty(2, 6, dtype=torch.int8))
    def out(cid, vid, X, Out):
        a, b = loaded(X), T.alloc_ub((2, 6), "float32")
        T.reshape(a, a)
        T.reshape(a, b)
        T.clear(a)
        T.reshape(b[:, 0:2], b[1:2, 2:6])
        T.copy(b, Out)

    y = x.view(2, 6).clone()
    y[1, 2:] = y[:, :2].flatten()
    assert_equal(out, y.round())


def test_atomics_add_once_for_each_block(target):
    x = small(3, 8)

    @run_on_npu(x, torch.zeros(4, 8), blocks=5)
    def out(cid, vid, X, Out):
        a = loaded(X)
        T.atomic_add(Out[0, 0], a)
        T.npuir_atomic_add(Out[0, 0], a, [1, 2])
        for i, j in T.Parallel(3, 2):
            T.atomic_addx4(Out[i, 4 * j], a[i, 4 * j], size=[1, 4])
        T.atomic_add(Out[3, vid], 1)

    expected = torch.cat([10 * x, 5 * torch.eye(1, 8)])
    expected[0, :2] += 5 * x[0, :2]
    assert_equal(out, expected)


@sweep(
    quick=5,
    shape=[(64, 32, 64), (1, 40, 17), (33, 7, 1), (130, 48, 200), (16, 16, 16)],
    cut=[None, (0, 0, 0), (1, 0, 1), (1, 3, 1), (0, 99, 0)],
    a_transpose=[False, True],
    b_transpose=[False, True],
    dtype=[torch.float16, torch.int8, torch.bfloat16],
)
def test_gemm(target, shape, cut, a_transpose, b_transpose, dtype):
    m, k, n = shape
    size = [max(extent - less, 0) for extent, less in zip(shape, cut or (0, 0, 0), strict=True)]
    a, b = small(m, k, dtype=dtype), small(k, n, dtype=dtype)
    old = small(m, n, dtype=torch.float32 if dtype.is_floating_point else torch.int32)
    if dtype.is_floating_point:
        a[:, size[1] :] = b[size[1] :] = math.nan
    stored = (a.T if a_transpose else a).contiguous(), (b.T if b_transpose else b).contiguous()

    @run_on_npu(ints(*size), *stored, old.clone())
    def out(cid, vid, Size, A, B, C):
        left, right, total = loaded(A), loaded(B), T.alloc_L0C(C.shape, C.dtype)
        T.copy(C, total)
        for step in T.serial(3):
            given = cut and [Size[0], Size[1], Size[2]]
            T.gemm(left, right, total, given, step == 1, a_transpose, b_transpose)
        T.copy(total, C)

    m, k, n = size
    old[:m, :n] = 2 * a[:m, :k].double() @ b[:k, :n].double()
    assert_equal(out, old)


def test_gemm_on_parts_of_buffers_uses_the_tensor_cores(target, remarks):
    a, b = small(2, 64, 64, dtype=torch.float16), small(64, 32, dtype=torch.float16)

    @run_on_npu(a, b, torch.empty(64, 64))
    def out(cid, vid, A, B, C):
        left, right, total = loaded(A), loaded(B), T.alloc_L0C((64, 64), "float32")
        T.npuir_dot(left[1, :, :], right, total[:, 0:32], initC=True)
        for half in T.serial(2):
            corners = left[0, 0, 32 * half], right[32 * half, 0], total[0, 32]
            T.gemm(*corners, size=[64, 32, 32], initC=half == 0)
        T.copy(total, C)

    assert_equal(out, torch.cat([a[1].float() @ b.float(), a[0].float() @ b.float()], 1))
    assert not [remark for remark in remarks if "does not use the tensor cores" in remark]


def test_vector_operations_are_collectives_in_an_ordinary_launch(target):
    x = torch.rand(8, 40) + 1

    @run(x, torch.empty_like(x), threads=64)
    def out(X, Out):
        a, total = T.alloc_fragment((8, 40), "float32"), T.alloc_shared((8, 1), "float32")
        T.copy(X[0, 0], a, size=[8, 40])
        T.reduce(a, total, dims=[1], reduce_mode="sum")
        T.vrsqrt(total, total)
        T.vmul(a, total, a)
        T.copy(a, Out)

    torch.testing.assert_close(out, x * x.sum(1, True).rsqrt())


MISUSES = {
    r"vadd: the extents .4, 8. of `a` .*8, 4. of `b`": lambda a, b, n: T.vadd(a, 1, b),  # <-
    "copy: the extents": lambda a, b, n: T.copy(a, b),  # <-
    "too few for the extents": lambda a, b, n: T.copy(a, b, size=[2, 2, 2]),  # <-
    "a size must be an integer": lambda a, b, n: T.copy(a, b, size=[2, 2.5]),  # <-
    "vexp gives floats": lambda a, b, n: T.vexp(a, n),  # <-
    "not a comparison": lambda a, b, n: T.vcmp(a, a, n, "<"),  # <-
    "not a supported rounding mode": lambda a, b, n: T.vcast(a, n, round_mode="up"),  # <-
    "as many strides": lambda a, b, n: T.arange(n, [1]),  # <-
    "no dimension 2": lambda a, b, n: T.reduce(a, b, [2], "sum"),  # <-
    r"it leaves the extents \(4, 1\)": lambda a, b, n: T.reduce_sum(a, b),  # <-
    r"leaves the extents \(1, 8\)": lambda a, b, n: T.reduce(a, b, 0, "sum", [4, 8]),  # <-
    "not a supported reduction": lambda a, b, n: T.reduce(a, b, 0, "mean"),  # <-
    "one constant number": lambda a, b, n: T.reshape(a, b[0:2, :]),  # <-
    "gives K the extent 8": lambda a, b, n: T.gemm(a, a, b),  # <-
    "has only 4 rows": lambda a, b, n: T.gemm(a, b, a, [8, 4, 4]),  # <-
    "is .M, K, N., not": lambda a, b, n: T.gemm(a, b, a, [4, 4]),  # <-
    "cannot be summed in the int32": lambda a, b, n: T.gemm(a, b, n, [4, 8, 4]),  # <-
    "needs global or shared memory": lambda a, b, n: T.atomic_add(a, a),  # <-
    "expected a buffer": lambda a, b, n: T.vadd(a, a, 3),  # <-
    "missing 1 required": lambda a, b, n: T.vadd(a, a),  # <-
    "`T.gather` is not supported": lambda a, b, n: T.gather(a, b, n),  # <-
    "is not a pipe": lambda a, b, n: T.pipe_barrier("V"),  # <-
    "must be set or awaited in a scope": lambda a, b, n: T.sync_block_set(0),  # <-
    "a thread index needs threads": lambda a, b, n: T.get_thread_binding(),  # <-
    "needs threads": lambda a, b, n: T.sync_warp(),  # <-
}  # fmt: skip


@pytest.mark.parametrize("message", MISUSES)
def test_a_misuse_is_reported_at_its_line(sim, message):
    with fails(message):

        @run_on_npu()
        def kernel(cid, vid):
            a, b = T.alloc_ub((4, 8), "float32"), T.alloc_ub((8, 4), "float32")
            n = T.alloc_ub((4, 8), "int32")
            MISUSES[message](a, b, n)
