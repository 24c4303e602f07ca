"""Sizes, tensors and on-chip storage."""

from __future__ import annotations

import re
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, Variable, view
from tilewright.capture.errors import error, here
from tilewright.capture.parameters import Tensor
from tilewright.capture.trace import builder, current
from tilewright.capture.values import build, lift, lift_all

__all__ = [
    "alloc_buffer", "alloc_fragment", "alloc_global", "alloc_local", "alloc_shared", "alloc_var",
    "const", "dynamic", "empty", "reshape", "symbolic", "view",
]  # fmt: skip

_SCOPES = {
    "global": _core.Scope.GLOBAL,
    "shared": _core.Scope.SHARED,
    "shared.dyn": _core.Scope.SHARED,
    "local.fragment": _core.Scope.FRAGMENT,
    "local": _core.Scope.LOCAL,
    "local.var": _core.Scope.LOCAL,
}


def _one_or_several(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _names(text: Any) -> list[str]:
    if isinstance(text, str) and (names := re.findall(r"[^,\s]+", text)):
        return names
    hint = "a constant of a given type is written as in `T.float32(2)`"
    raise error(f'expected the names of sizes, such as "m, n", but got {text!r}', hint)


def dynamic(name: str, dtype: Any = "int32") -> Any:
    """A size that each call binds from its tensors. `"m, n"` gives two."""
    kind = dtypes.dtype(dtype)
    return _one_or_several([build(_core.dynamic_size, each, kind) for each in _names(name)])


symbolic = dynamic


def const(name: str, dtype: Any = "int32") -> Any:
    """A size that is read from the tensors, with a kernel compiled for each value."""
    return _one_or_several([current().constant(each) for each in _names(name)])


def empty(*shape: Any, dtype: Any = "float32") -> Any:
    """An uninitialised output, which the function must return."""
    if len(shape) > 1 and (last := dtypes.find_dtype(shape[-1])):
        shape, dtype = shape[:-1], last
    return current().add_output(Tensor(shape[0] if len(shape) == 1 else shape, dtype))


def alloc_buffer(shape: Any, dtype: Any = "float32", scope: str = "global") -> Buffer:
    if scope not in _SCOPES:
        raise error(f"the scope {scope!r} is not supported", f"use one of {', '.join(_SCOPES)}")
    dtype, sizes = dtypes.dtype(dtype), lift_all(shape) or [lift(1)]
    if scope == "global":
        return Buffer(builder().add_workspace("", dtype, sizes, False, here()))
    if builder().in_npu_kernel() and _SCOPES[scope] != _core.Scope.LOCAL:
        return Buffer(builder().allocate_in(_core.NpuMemory.ANY, dtype, sizes, here()))
    return Buffer(builder().allocate("", dtype, _SCOPES[scope], sizes, here()))


def alloc_global(shape: Any, dtype: Any, scope: str = "global") -> Buffer:
    """Scratch that the launches of one call share."""
    return alloc_buffer(shape, dtype, scope)


def alloc_shared(shape: Any, dtype: Any, scope: str = "shared.dyn") -> Buffer:
    return alloc_buffer(shape, dtype, scope)


def alloc_fragment(shape: Any, dtype: Any, scope: str = "local.fragment") -> Buffer:
    """A tile that is spread over the registers of the block's threads."""
    return alloc_buffer(shape, dtype, scope)


def alloc_local(shape: Any, dtype: Any, scope: str = "local") -> Buffer:
    """An array of which each thread has its own."""
    return alloc_buffer(shape, dtype, scope)


def alloc_var(dtype: Any, *given: Any, init: Any = None, scope: str = "local.var") -> Variable:
    """A mutable scalar of each thread. It starts as `init`, which may be positional, or as zero."""
    init = next((value for value in given if not isinstance(value, str)), init)
    storage = alloc_buffer(1, dtype, "local")
    storage[0] = 0 if init is None else init
    return Variable(storage[0].native, unnamed=storage)


def reshape(src: Any, shape: Any) -> Buffer:
    return view(src, shape)
