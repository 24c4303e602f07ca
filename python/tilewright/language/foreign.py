"""Addresses, and calls of CUDA functions."""

from __future__ import annotations

from typing import Any

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, Pointer, Region, first_element, view
from tilewright.capture.errors import error, here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, lift, lift_all

__all__ = [
    "access_ptr", "address_of", "call_extern", "call_pure_extern", "import_source", "make_tensor",
    "tvm_access_ptr", "type_annotation",
]  # fmt: skip


def address_of(obj: Any) -> Pointer:
    return Pointer(first_element(obj))


def access_ptr(
    base: Any, access_type: str | int = "r", *extents: Any, offset: Any = 0, **hints: Any
) -> Pointer:
    """An address through which a function reads (`"r"`), writes (`"w"`) or does both (`"rw"`)."""
    if access_type not in ("r", "w", "rw", 1, 2, 3):
        raise error(f'the access type must be "r", "w" or "rw", not {access_type!r}')
    return Pointer(first_element(base), access_type in ("r", 1)).advanced(offset)


def type_annotation(dtype: Any) -> dtypes.dtype:
    return dtypes.dtype(dtype)


def tvm_access_ptr(ptype: Any, data: Any, offset: Any, extent: Any, rw_mask: int) -> Pointer:
    typed = data if ptype == data.dtype else view(data, None, ptype)
    return access_ptr(typed, rw_mask, offset=offset)


def make_tensor(ptr: Any, shape: Any, dtype: Any = "float32", strides: Any = None) -> Buffer:
    """The tensor at an address, which must be a multiple of 16 bytes."""
    layout = lift_all(shape), lift_all(strides or ())
    return Buffer(builder().tensor_at(lift(ptr), dtypes.dtype(dtype), *layout, here()))


def import_source(source: str | None = None) -> None:
    """Puts CUDA C++ before the kernel, for `T.call_extern`."""
    if source is not None:
        builder().add_foreign_source(str(source))


def _argument(value: Any) -> tuple[_core.Expr, bool]:
    if not isinstance(value, Buffer | Region | Pointer):
        return lift(value), False
    return _core.address_of(first_element(value)), isinstance(value, Pointer) and value.read_only


def call_extern(*args: Any, dtype: Any = None) -> Expr | None:
    """`call_extern(dtype, name, *arguments)` calls a function here; `"handle"` means no result."""
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    if not args or not isinstance(args[0], str):
        raise error("`T.call_extern` takes a type, the name of a function, and its arguments")
    returned = None if str(dtype) in ("handle", "void", "") else dtypes.dtype(dtype)
    result = builder().call_foreign(args[0], [*map(_argument, args[1:])], returned, here())
    return None if result is None else Expr(result)


call_pure_extern = call_extern
