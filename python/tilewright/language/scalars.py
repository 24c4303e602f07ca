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
