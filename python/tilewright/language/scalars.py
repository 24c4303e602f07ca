"""Functions of scalars. They need no kernel, so sizes can be computed with them anywhere."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes, values
from tilewright.capture.errors import error
from tilewright.capture.values import Expr, Operation, apply, build, lift, settle

__all__ = [
    "And", "Cast", "Not", "Or", "Select", "__cos", "__exp", "__exp10", "__log", "__log10", "__log2",
    "__sin", "__tan", "abs", "all", "any", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cast", "cdiv", "ceil", "ceildiv", "clamp", "copysign", "cos", "erf", "exp",
    "exp10", "exp2", "fabs", "floor", "floordiv", "floormod", "fmod", "if_then_else",
    "index_to_coordinates", "infinity", "isfinite", "isinf", "isnan", "likely", "log", "log10",
    "log1p", "log2", "max", "max_value", "min", "min_value", "nearbyint", "popcount", "pow",
    "reinterpret", "round", "rsqrt", "shift_left", "shift_right", "sigmoid", "sin", "sqrt", "tan",
    "tanh", "trunc", "truncdiv", "truncmod",
    "Broadcast", "__ffs", "abs2", "add2", "byte_perm", "clz", "extract_lane", "fast_rcp", "fma",
    "fma2", "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_fsqrt", "ieee_mul", "ieee_sub",
    "max2", "min2", "mul2", "sub2", "dot_bytes", "look_up_bytes",
]  # fmt: skip


def _function(name: str, operation: Operation, parameters: str = "x") -> Callable[..., Any]:
    """On Python ints alone, an int32 result is a Python int too."""
    names = parameters.split()

    def function(*operands: Any, dtype: Any = None, span: Any = None, **named: Any) -> Any:
        rest = names[len(operands) :]
        if len(operands) > len(names) or named.keys() != set(rest):
            given = ", ".join([f"{len(operands)} by position", *named])
            raise error(f"`T.{name}` takes ({', '.join(names)}), but was given {given}")
        operands += tuple(named[each] for each in rest)
        result = apply(operation, *operands)
        typed = builtins.any(isinstance(x, Expr) for x in operands)
        return result if typed else settle(result.native)

    function.__name__ = function.__qualname__ = name
    return function


def _folding(name: str, operation: Operation) -> Callable[..., Any]:
    """Takes one operand or more."""
    pair = _function(name, operation, "a b")

    def function(*operands: Any, **named: Any) -> Any:
        if named or not operands:
            return pair(*operands, **named)
        return functools.reduce(pair, operands)

    function.__name__ = function.__qualname__ = name
    return function


ceildiv = cdiv = _function("ceildiv", _core.ceil_div, "lhs rhs")
floordiv = _function("floordiv", values.floor_divide, "a b")
floormod = _function("floormod", _core.modulo, "a b")
truncdiv = _function("truncdiv", _core.trunc_div, "a b")
truncmod = _function("truncmod", _core.trunc_mod, "a b")
fmod = _function("fmod", _core.fmod, "x y")
shift_left = _function("shift_left", _core.shift_left, "x y")
shift_right = _function("shift_right", _core.shift_right, "x y")
bitwise_and = _function("bitwise_and", _core.bit_and, "x y")
bitwise_or = _function("bitwise_or", _core.bit_or, "x y")
bitwise_xor = _function("bitwise_xor", _core.bit_xor, "x y")
bitwise_not = _function("bitwise_not", _core.bit_not)
popcount = _function("popcount", _core.popcount)

And = _folding("And", _core.logical_and)
Or = _folding("Or", _core.logical_or)
all = _folding("all", _core.logical_and)
any = _folding("any", _core.logical_or)
Not = _function("Not", _core.logical_not, "a")
if_then_else = _function("if_then_else", _core.select, "cond t f")
Select = _function("Select", _core.select, "condition true_value false_value")
min = _folding("min", _core.min)
max = _folding("max", _core.max)
clamp = _function("clamp", _core.clamp, "dst min_val max_val")
abs = fabs = _function("abs", _core.abs)

exp = __exp = _function("exp", _core.exp)
exp2 = _function("exp2", _core.exp2)
exp10 = __exp10 = _function("exp10", _core.exp10)
log = __log = _function("log", _core.log)
log2 = __log2 = _function("log2", _core.log2)
log10 = __log10 = _function("log10", _core.log10)
log1p = _function("log1p", _core.log1p)
sqrt = _function("sqrt", _core.sqrt)
rsqrt = _function("rsqrt", _core.rsqrt)
sigmoid = _function("sigmoid", _core.sigmoid)
tanh = _function("tanh", _core.tanh)
sin = __sin = _function("sin", _core.sin)
cos = __cos = _function("cos", _core.cos)
tan = __tan = _function("tan", _core.tan)
erf = _function("erf", _core.erf)
pow = _function("pow", _core.pow, "x y")
floor = _function("floor", _core.floor)
ceil = _function("ceil", _core.ceil)
trunc = _function("trunc", _core.trunc)
round = nearbyint = _function("round", _core.round)
copysign = _function("copysign", _core.copysign, "x1 x2")
isnan = _function("isnan", _core.is_nan)
isinf = _function("isinf", _core.is_inf)
isfinite = _function("isfinite", _core.is_finite)


clz = _function("clz", _core.count_leading_zeros)
__ffs = _function("__ffs", _core.find_first_set)
byte_perm = _function("byte_perm", _core.permute_bytes, "x y selector")

dot_bytes = _function("dot_bytes", _core.dot_bytes, "a b sum")
fma = fma2 = _function("fma", _core.fma, "x y z")
fast_rcp = _function("fast_rcp", _core.fast_rcp)
abs2, min2, max2 = abs, min, max
add2 = _function("add2", _core.add, "x y")
sub2 = _function("sub2", _core.subtract, "x y")
mul2 = _function("mul2", _core.multiply, "x y")


def _rounded(name: str, operation: Operation, count: int) -> Callable[..., Expr]:
    def function(*operands: Any, rounding_mode: str = "rn") -> Expr:
        """Rounded once, to nearest even, even under fast math."""
        if len(operands) < count or (rounding_mode, *operands[count:]) not in (
            ("rn",),
            ("rn",) * 2,
        ):
            raise error(f'`T.{name}` takes {count} values, and rounds only to nearest ("rn")')
        return apply(operation, *operands[:count])

    function.__name__ = function.__qualname__ = name
    return function


ieee_add = _rounded("ieee_add", _core.ieee_add, 2)
ieee_sub = _rounded("ieee_sub", lambda a, b: _core.ieee_add(a, _core.negate(b)), 2)
ieee_mul = _rounded("ieee_mul", _core.ieee_mul, 2)
ieee_fdiv = _rounded("ieee_fdiv", _core.ieee_div, 2)
ieee_frcp = _rounded("ieee_frcp", lambda x: _core.ieee_div(lift(1), x), 1)
ieee_fsqrt = _rounded("ieee_fsqrt", _core.ieee_sqrt, 1)
ieee_fmaf = _rounded("ieee_fmaf", _core.fma, 3)


def Broadcast(value: Any, lanes: int) -> Expr:
    """A packed value with `value` in each lane."""
    return build(_core.pack, [lift(value)] * values.static_int(lanes, "`lanes`"))


def extract_lane(value: Any, lane: int) -> Expr:
    return build(_core.lane_of, lift(value), values.static_int(lane, "`lane`"))


def cast(value: Any, dtype: Any) -> Expr:
    return values.cast(value, dtype)


def Cast(dtype: Any, value: Any) -> Expr:
    return values.cast(value, dtype)


def reinterpret(value: Any = None, dtype: Any = None) -> Expr:
    """The same bits as another type. The type may come first or second."""
    if dtypes.find_dtype(value):
        value, dtype = dtype, value
    return build(_core.reinterpret, dtypes.dtype(dtype), lift(value))


def infinity(dtype: Any) -> Expr:
    return build(_core.infinity, dtypes.dtype(dtype))


def max_value(dtype: Any) -> Expr:
    return build(_core.max_value, dtypes.dtype(dtype))


def min_value(dtype: Any) -> Expr:
    return build(_core.min_value, dtypes.dtype(dtype))


def likely(condition: Any) -> Any:
    return condition


def index_to_coordinates(index: Any, shape: Sequence[Any]) -> list[Any]:
    """The row-major coordinates of a flat index."""
    coordinates: list[Any] = []
    for extent in reversed(shape):
        coordinates.insert(0, index % extent)
        index = index // extent
    return coordinates


def look_up_bytes(indices: Any, table: Sequence[int]) -> Any:
    """Replaces each of a word's four bytes by the entry that its low four bits number."""
    entries = list(table)
    if len(entries) != 16 or not builtins.all(type(x) is int and -128 <= x < 256 for x in entries):
        raise error("the table of `T.look_up_bytes` must be 16 Python ints that each fit a byte")
    return apply(lambda word: _core.look_up_bytes(word, [x & 255 for x in entries]), indices)
