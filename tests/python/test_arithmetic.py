"""Types, promotion, and the functions of scalars."""

import math
import operator
import pickle

import numpy
import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, elementwise, ints, run

INF, NAN = math.inf, math.nan


def test_every_spelling_of_a_type_is_one_string():
    for spelling in ("half", T.half, torch.float16, numpy.float16, numpy.dtype("float16")):
        assert T.dtype(spelling) is T.float16
    assert [T.dtype(kind) for kind in (int, float, bool)] == ["int32", "float32", "bool"]
    assert {"bfloat16": 1}[T.bfloat16] == 1 and getattr(torch, T.float8_e4m3) is torch.float8_e4m3fn
    assert T.float8_e4m3 == "float8_e4m3" and T.int8 != "uint8"
    assert (T.int4.bits, T.bfloat16x2.bytes, T.bfloat16x2.lanes) == (4, 4, 2)
    assert T.tfloat32.as_torch() is torch.float32 and T.fp8.determine_fp8_type() is T.float8_e4m3fn
    assert pickle.loads(pickle.dumps(T.long)) is T.int64


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float16", 0.5, "float32"),
        ("float16", 2, "float16"),
        ("float32", "float64", "float64"),
        ("float16", "bfloat16", "float16"),
        ("bfloat16", "float8_e4m3", "bfloat16"),
        ("float8_e5m2", "int64", "float8_e5m2"),
        ("bool", "int8", "int8"),
        ("int8", "int8", "int8"),
        ("int32", "uint32", "uint32"),
        ("uint8", 4, "int32"),
        ("int32", 1 << 40, "int64"),
    ],
)
def test_promotion(left, right, result):
    left, right = (T.cast(T.dynamic("n"), x) if isinstance(x, str) else x for x in (left, right))
    assert (left + right).dtype == (right * left).dtype == T.max(left, right).dtype == result


def test_sizes_can_be_computed_outside_any_kernel():
    n = T.dynamic("n")
    assert tilewright.cdiv(n + 1, 128).dtype == (numpy.int64(2) * n).dtype == "int32"
    assert tilewright.cdiv(2**70 + 1, 2) == 2**69 + 1
    assert [tilewright.next_power_of_2(x) for x in (1, 2, 3, 64, 65)] == [1, 2, 4, 64, 128]
    assert T.index_to_coordinates(23, (2, 3, 4)) == [1, 2, 3]


DIVISIONS = [
    (operator.floordiv, operator.floordiv),
    (operator.mod, operator.mod),
    (T.truncdiv, lambda a, b: int(a / b)),
    (T.truncmod, lambda a, b: int(math.fmod(a, b))),
    (T.ceildiv, lambda a, b: -(-a // b)),
]


@pytest.mark.parametrize(("ours", "reference"), DIVISIONS)
def test_division_rounds_alike_folded_and_at_run_time(target, ours, reference):
    a, b = [-9, 9, -9, 9, 0, -8, 2**31 - 5], [4, 4, -4, -4, 3, 4, 4]
    expected = list(map(reference, a, b))
    assert elementwise(ours, ints(*a), ints(*b)).tolist() == expected
    assert elementwise(lambda x: ours(x, 4), ints(*a)).tolist() == [reference(x, 4) for x in a]
    assert [int(ours(T.int32(x), y)) for x, y in zip(a, b, strict=True)] == expected


def test_bit_operations(target):
    def mix(x):
        return ((x >> 2) & 0x3C | (x << 3)) ^ ~x

    x = ints(-77, 0, 5, 123456)
    assert_equal(elementwise(mix, x), mix(x))
    assert elementwise(lambda v: T.uint32(v) >> 28, x).tolist() == [15, 0, 0, 0]
    assert elementwise(T.popcount, ints(0, 7, -1)).tolist() == [0, 3, 32]


def test_narrow_integers_wrap(target):
    x = torch.tensor([100, -100, 3], dtype=torch.int8)
    assert elementwise(lambda v: v + v, x, dtype=torch.int32).tolist() == [-56, 56, 6]


FUNCTIONS = "exp exp2 log log2 log1p sqrt rsqrt sigmoid tanh sin cos erf abs floor ceil trunc round"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_functions_agree_with_torch(target, dtype):
    names = [*FUNCTIONS.split(), "log10", "tan"]
    x = torch.cat([torch.rand(30) * 8 + 0.01, torch.tensor([0.5, 2.5])]).to(dtype)

    @run(x, torch.empty(len(names), 32, dtype=dtype), threads=32)
    def result(X, Y):
        for i in T.Parallel(32):
            for row, name in enumerate(names):
                Y[row, i] = getattr(T, name)(X[i])

    expected = torch.stack([getattr(torch, name)(x.double()) for name in names])
    torch.testing.assert_close(result, expected.to(dtype))


def test_powers_of_ten(target):
    exponents = torch.arange(-5.0, 11)
    powers = (10 ** exponents.double()).float()
    torch.testing.assert_close(elementwise(T.exp10, exponents), powers, rtol=5e-7, atol=0)
    assert_equal(elementwise(T.log10, powers[5:]), exponents[5:])


def test_fmod_is_exact_and_has_the_sign_of_the_dividend(target):
    x = torch.cat([torch.randn(58) * 10 ** torch.linspace(-3, 14, 58), torch.tensor([-6, 1, INF])])
    y = torch.cat([torch.randn(58), torch.tensor([3, INF, 2])])
    assert_equal(elementwise(T.fmod, x, y), x.double().fmod(y.double()))
    assert T.fmod(-9, 4) == -1


def test_operands_may_be_named():
    assert T.clamp(7, max_val=5, min_val=1) == T.ceildiv(lhs=9, rhs=2) == T.max(a=5, b=1) == 5
    assert T.if_then_else(False, t=1, f=2) == T.Select(True, true_value=2, false_value=1) == 2
    assert T.any(False, False, True) and not T.all(True, True, False)
    assert T.__exp is T.exp and T.nearbyint is T.round


def test_min_and_max_ignore_nan(target):
    a, b = torch.tensor([1, NAN, 2, -INF]), torch.tensor([NAN, 3, 5, 0])
    assert elementwise(T.max, a, b).tolist() == [1, 3, 5, 0]
    assert elementwise(T.min, a, b).tolist() == [1, 3, 2, -INF]
    assert elementwise(lambda x: T.clamp(x, 0, 1.5), a).tolist() == [1, 0, 1.5, 0]


def test_classifying_floats(target):
    def classify(x):
        return T.isnan(x) * 4 + T.isinf(x) * 2 + T.isfinite(x)

    assert elementwise(classify, torch.tensor([NAN, -INF, 1])).tolist() == [4, 2, 1]


def test_infinities_survive_fast_math(target):
    fast = {tilewright.PassConfigKey.TL_ENABLE_FAST_MATH: True}

    @run(torch.tensor([1.0, 0, 0]), pass_configs=fast)
    def result(A):
        masked = A[0] - T.infinity("float32")
        A[0], A[1], A[2] = masked, T.exp2(masked), T.max(masked, T.min_value("float16"))

    assert result.tolist() == [-INF, 0, -65504]


def test_casts_between_floats_and_integers(target):
    x = torch.tensor([2.9, -2.9, 300.0])
    assert elementwise(T.int32, x).tolist() == [2, -2, 300]
    assert elementwise(lambda v: T.Cast("uint8", v.astype(T.int32)), x).tolist() == [2, 254, 44]


def test_a_python_float_keeps_its_digits_as_a_float64(target):
    x = torch.zeros(1, dtype=torch.float64)
    assert elementwise(lambda v: v + T.float64(0.1), x).item() == 0.1


def test_reinterpret_takes_its_operands_in_any_order(target):
    def round_trip(x):
        bits = T.reinterpret(x, "int32") + T.reinterpret("int32", T.float32(0))
        return T.reinterpret(bits + (1 << 23), dtype=T.float32)

    assert elementwise(round_trip, torch.tensor([1.5, -4])).tolist() == [3, -8]


@pytest.mark.parametrize(("dtype", "top"), [(torch.float8_e4m3fn, 448), (torch.float8_e5m2, 57344)])
def test_casts_to_fp8_round_to_even_and_saturate(target, dtype, top):
    x = torch.cat([torch.randn(250) * top / 4, torch.tensor([1e5, INF, -INF, NAN, -0.0, 17])])
    result = elementwise(lambda v: v, x, dtype=dtype)
    assert_equal(result, x.clamp(-top, top).to(dtype))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu])
def test_every_fp8_code_has_its_value(target, dtype):
    codes = torch.arange(256).to(torch.uint8).view(dtype)
    assert_equal(elementwise(lambda v: v, codes, dtype=torch.float32), codes.float())


def test_a_nan_stays_a_nan_in_bfloat16(target):
    nan = ints(0x7F800001, 0x7FFFFFFF).view(torch.float32)
    assert elementwise(lambda v: v, nan, dtype=torch.bfloat16).isnan().all()


def test_fp4_rounds_to_even_and_packs_the_low_nibble_first(target):
    @tilewright.jit
    def to_fp4(X: T.Tensor(8, "float32")):
        Y = T.empty(8, T.float4_e2m1fn)
        with T.Kernel(1, threads=32):
            T.copy(X, Y)
        return Y

    packed = to_fp4(torch.tensor([2.5, 5, 0.25, 0.75, -1.5, 100, 3.5, -6]))
    assert packed.dtype == torch.float4_e2m1fn_x2
    assert packed.view(torch.uint8).tolist() == [0x64, 0x20, 0x7B, 0xF6]


def test_int4_is_signed_and_its_neighbours_are_unharmed(target):
    @tilewright.jit
    def negate_odd(X: T.Tensor(4, T.int4)):
        Before = T.empty(4, "int32")
        with T.Kernel(1, threads=32):
            for i in T.Parallel(4):
                Before[i] = X[i]
                if i % 2:
                    X[i] = -T.int32(X[i])
        return Before

    packed = torch.tensor([0x2D, 0xF7], dtype=torch.uint8)
    assert negate_odd(packed).tolist() == [-3, 2, 7, -1]
    assert packed.tolist() == [0xED, 0x17]
