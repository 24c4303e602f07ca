"""Functions of scalars. They need no kernel, so sizes can be computed with them anywhere."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes, values
from tilewright.capture.errors import error
from tilewright.capture.values import Expr, Operation, apply, build, lift, settle

__all__ = [
    "And", "Cast", "Not", "Or", "Select", "abs", "bitwise_and", "bitwise_not", "bitwise_or",
    "bitwise_xor", "cast", "cdiv", "ceil", "ceildiv", "clamp", "copysign", "cos", "erf", "exp",
    "exp2", "fabs", "floor", "floordiv", "floormod", "if_then_else", "index_to_coordinates",
    "infinity", "isfinite", "isinf", "isnan", "likely", "log", "log1p", "log2", "max", "max_value",
    "min", "min_value", "popcount", "pow", "reinterpret", "round", "rsqrt", "shift_left",
    "shift_right", "sigmoid", "sin", "sqrt", "tanh", "trunc", "truncdiv", "truncmod",
]  # fmt: skip


def _function(operation: Operation, arity: int) -> Callable[..., Any]:
    """On Python ints alone, an int32 result is a Python int too."""

    def function(*operands: Any, dtype: Any = None) -> Any:
        if len(operands) != arity:
            raise error(f"this function takes {arity} operands, but was given {len(operands)}")
        result = apply(operation, *operands)
        return result if any(isinstance(x, Expr) for x in operands) else settle(result.native)

    return function


def _folding(operation: Operation) -> Callable[..., Any]:
    pair = _function(operation, 2)
    return lambda first, *rest: functools.reduce(pair, rest, first)


ceildiv = cdiv = _function(_core.ceil_div, 2)
floordiv = _function(values.floor_divide, 2)
floormod = _function(_core.modulo, 2)
truncdiv = _function(_core.trunc_div, 2)
truncmod = _function(_core.trunc_mod, 2)
shift_left = _function(_core.shift_left, 2)
shift_right = _function(_core.shift_right, 2)
bitwise_and = _function(_core.bit_and, 2)
bitwise_or = _function(_core.bit_or, 2)
bitwise_xor = _function(_core.bit_xor, 2)
bitwise_not = _function(_core.bit_not, 1)
popcount = _function(_core.popcount, 1)

And = _folding(_core.logical_and)
Or = _folding(_core.logical_or)
Not = _function(_core.logical_not, 1)
if_then_else = Select = _function(_core.select, 3)
min = _folding(_core.min)
max = _folding(_core.max)
clamp = _function(_core.clamp, 3)
abs = fabs = _function(_core.abs, 1)

exp = _function(_core.exp, 1)
exp2 = _function(_core.exp2, 1)
log = _function(_core.log, 1)
log2 = _function(_core.log2, 1)
log1p = _function(_core.log1p, 1)
sqrt = _function(_core.sqrt, 1)
rsqrt = _function(_core.rsqrt, 1)
sigmoid = _function(_core.sigmoid, 1)
tanh = _function(_core.tanh, 1)
sin = _function(_core.sin, 1)
cos = _function(_core.cos, 1)
erf = _function(_core.erf, 1)
pow = _function(_core.pow, 2)
floor = _function(_core.floor, 1)
ceil = _function(_core.ceil, 1)
trunc = _function(_core.trunc, 1)
round = _function(_core.round, 1)
copysign = _function(_core.copysign, 2)
isnan = _function(_core.is_nan, 1)
isinf = _function(_core.is_inf, 1)
isfinite = _function(_core.is_finite, 1)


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
