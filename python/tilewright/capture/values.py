"""Values that are known only when the kernel runs, and how Python's operators spell them."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.errors import error, relocated

Operation = Callable[..., _core.Expr]


def lift(value: Any) -> _core.Expr:
    """The native form of an `Expr` or a number."""
    if isinstance(value, Expr):
        return value.native
    if isinstance(value, bool):
        return _core.boolean(value)
    if isinstance(value, int | numbers.Integral):
        if -(2**63) <= (integer := int(value)) < 2**63:
            return _core.integer(integer)
        if 0 < integer < 2**64:
            return _core.cast("uint64", _core.integer(integer - 2**64))
        raise error(f"{value} does not fit 64 bits")
    if isinstance(value, float | numbers.Real):
        return _core.real(float(value))
    if type(value).__module__ == "numpy" and value.ndim == 0:
        return lift(value.item())
    raise error(f"expected a number or a scalar expression, but got {describe(value)}")


def lift_all(sizes: Any) -> list[_core.Expr]:
    """A shape or an index, which may be given as its only entry."""
    return [lift(size) for size in (sizes if isinstance(sizes, tuple | list) else [sizes])]


def describe(value: object) -> str:
    ours = type(value).__module__.startswith("tilewright.")
    return repr(value) if ours or value is None else f"a `{type(value).__name__}`"


def build(operation: Operation, *operands: Any) -> Expr:
    """An operation on native operands."""
    try:
        return Expr(operation(*operands))
    except _core.CompileError as unplaced:
        raise relocated(unplaced) from None


def apply(operation: Operation, *operands: Any) -> Expr:
    return build(operation, *map(lift, operands))


def cast(value: Any, dtype: Any) -> Expr:
    if isinstance(value, str):  # As in `T.float32("inf")`.
        value = float(value)
    return build(_core.cast, dtypes.dtype(dtype), lift(value))


def settle(native: _core.Expr) -> Any:
    """An int32 constant as a Python int, and anything else as an `Expr`."""
    constant = native.as_int()
    return Int(constant) if constant is not None and native.type == "int32" else Expr(native)


def settle_all(natives: Iterable[_core.Expr]) -> tuple[Any, ...]:
    return tuple(map(settle, natives))


def is_dynamic(value: object) -> bool:
    return isinstance(value, Expr) and value.constant is None


def static_int(value: Any, what: str) -> int:
    if is_dynamic(value) or not isinstance(value, Expr | numbers.Integral):
        raise error(f"{what} must be an integer known at compile time, but is {value!r}")
    if not -(2**31) <= int(value) < 2**31:
        raise error(f"{what} cannot be {value}")
    return int(value)


def member(enum: Any, name: str, what: str) -> Any:
    if (member := enum.__members__.get(str(name).upper())) is None:
        known = ", ".join(enum.__members__).lower()
        raise error(f"{name!r} is not a supported {what}", f"use one of {known}")
    return member


def _is_integer(native: _core.Expr) -> bool:
    return native.type.startswith(("int", "uint", "bool"))


def true_divide(a: _core.Expr, b: _core.Expr) -> _core.Expr:
    if a.type.startswith("int") and b.type.startswith("int"):
        hint = "use `//`, or cast one side to a float"
        raise _core.CompileError(f"`/` between the integers `{a}` and `{b}`\nhint: {hint}")
    return _core.divide(a, b)


def floor_divide(a: _core.Expr, b: _core.Expr) -> _core.Expr:
    if not (_is_integer(a) and _is_integer(b)):
        raise _core.CompileError(f"`//` takes integers, but got {a.type} and {b.type}")
    return _core.divide(a, b)


def _operator(operation: Operation, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        return apply(operation, other, self) if reflected else apply(operation, self, other)

    return method


def _operators(operation: Operation) -> tuple[Callable[[Any, Any], Any], ...]:
    return _operator(operation), _operator(operation, reflected=True)


class Expr:
    """A typed scalar. Building one records nothing: the statement that uses it evaluates it."""

    __array_ufunc__ = None  # So that a numpy scalar on the left defers to us.

    def __init__(self, native: _core.Expr, element: _core.Expr | None = None) -> None:
        self.native = native
        self._element = element

    @property
    def element(self) -> _core.Expr | None:
        """The load that gave this value, by which it can stand for a point in a buffer."""
        return self.native if self.native.is_load else self._element

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype(self.native.type)

    @property
    def constant(self) -> int | float | None:
        integer = self.native.as_int()
        return self.native.as_float() if integer is None else integer

    @property
    def value(self) -> int | float:
        if (constant := self.constant) is None:
            raise error(f"`{self}` is known only when the kernel runs, but Python needs it now")
        return constant

    def astype(self, dtype: Any) -> Expr:
        return cast(self, dtype)

    __add__, __radd__ = _operators(_core.add)
    __sub__, __rsub__ = _operators(_core.subtract)
    __mul__, __rmul__ = _operators(_core.multiply)
    __truediv__, __rtruediv__ = _operators(true_divide)
    __floordiv__, __rfloordiv__ = _operators(floor_divide)
    __mod__, __rmod__ = _operators(_core.modulo)
    __pow__, __rpow__ = _operators(_core.pow)
    __and__, __rand__ = _operators(_core.bit_and)
    __or__, __ror__ = _operators(_core.bit_or)
    __xor__, __rxor__ = _operators(_core.bit_xor)
    __lshift__, __rlshift__ = _operators(_core.shift_left)
    __rshift__, __rrshift__ = _operators(_core.shift_right)
    __lt__, __gt__ = _operators(_core.less)
    __le__, __ge__ = _operators(_core.less_equal)

    def __eq__(self, other: Any) -> Any:
        comparable = isinstance(other, Expr | numbers.Real)
        return apply(_core.equal, self, other) if comparable else NotImplemented

    def __ne__(self, other: Any) -> Any:
        comparable = isinstance(other, Expr | numbers.Real)
        return apply(_core.unequal, self, other) if comparable else NotImplemented

    def __hash__(self) -> int:
        return self.native.identity if self.constant is None else hash(self.constant)

    def __neg__(self) -> Expr:
        return apply(_core.negate, self)

    def __pos__(self) -> Expr:
        return self

    def __invert__(self) -> Expr:
        return apply(_core.bit_not, self)

    def __abs__(self) -> Expr:
        return apply(_core.abs, self)

    def __bool__(self) -> bool:
        if self.constant is None:
            raise error(
                f"Python cannot tell whether `{self}` holds: it is known only when the kernel runs",
                "branch on it in a kernel or a @T.macro; use T.min and T.max for min and max",
            )
        return bool(self.constant)

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __index__(self) -> int:
        if not isinstance(self.value, int):
            raise error(f"expected an integer, but `{self}` is {self.dtype}")
        return self.value

    def __iter__(self) -> NoReturn:
        raise error(f"`{self}` is one scalar, and cannot be unpacked or looped over")

    def __repr__(self) -> str:
        return str(self.native)


class Int(int):
    """A folded int32. It is a Python int that also answers what programs ask of an `Expr`."""

    @property
    def dtype(self) -> dtypes.dtype:
        return dtypes.dtype("int32")

    @property
    def value(self) -> int:
        return int(self)

    def astype(self, dtype: Any) -> Expr:
        return cast(self, dtype)
