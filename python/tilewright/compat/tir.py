"""What programs take from TVM's expression library."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes, values
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.capture.functions import PrimFunc
from tilewright.capture.values import Expr
from tilewright.language import scalars


class _Kind(type):
    """A class of TVM's expressions: calling it makes one, and `isinstance` recognises one."""

    make: Callable[..., Any]
    holds: Callable[[_core.Expr], bool]

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.make(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Expr) and cls.holds(value.native)


def _kind(name: str, make: Callable[..., Any], holds: Callable[[_core.Expr], bool]) -> _Kind:
    return _Kind(name, (), {"make": make, "holds": holds})


def _constant(value: Any, dtype: Any = None) -> Expr:
    return values.cast(value, dtype) if dtype else Expr(values.lift(value))


def _variable(name: str, dtype: Any = "int32") -> Expr:
    return Expr(_core.variable(name, dtypes.dtype(dtype)))


def _let(var: Any, value: Any, body: Any) -> Expr:
    """Expressions are pure and share their equal parts, so to bind is to substitute."""
    return values.apply(_core.substitute, body, var, values.cast(value, var.dtype))


def _keeping_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    return lambda a, b: scalars.Select(scalars.isnan(a) | scalars.isnan(b), a + b, choose(a, b))


_INTRINSICS = {"tl.max_nan": _keeping_nan(scalars.max), "tl.min_nan": _keeping_nan(scalars.min)}


def _call_intrin(dtype: Any, name: str, *operands: Any) -> Expr:
    if name not in _INTRINSICS:
        raise error(f"the intrinsic `{name}` is not supported")
    return values.cast(_INTRINSICS[name](*operands), dtypes.dtype(dtype))


OPERATIONS = SimpleNamespace(get=str)
"""`Op`, whose members are known by their names."""

MEMBERS = {name: getattr(scalars, name) for name in scalars.__all__} | {
    "Buffer": Buffer,
    "FloatImm": _kind("FloatImm", scalars.Cast, lambda e: e.as_float() is not None),
    "IntImm": _kind("IntImm", scalars.Cast, lambda e: e.as_int() is not None),
    "Let": _let,
    "Max": scalars.max,
    "Min": scalars.min,
    "Op": OPERATIONS,
    "PrimExpr": Expr,
    "PrimFunc": PrimFunc,
    "Var": _kind("Var", _variable, lambda e: e.parts()[0] == "var"),
    "call_intrin": _call_intrin,
    "const": _constant,
}
