"""The dialect for Huawei's Ascend NPUs: units, memories, flags and vector operations."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tilewright import _core
from tilewright.capture import dtypes
from tilewright.capture.buffers import Buffer, Region, operand
from tilewright.capture.control import DynamicBranch, StaticBranch
from tilewright.capture.errors import error, here, unsupported
from tilewright.capture.trace import builder, current
from tilewright.capture.values import Expr, is_dynamic, lift, lift_all, member, static_int
from tilewright.language import atomics, reductions, storage, tiles

_Transfer = _core.Transfer
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_UNSUPPORTED = ("gather", "interleave", "deinterleave", "concat", "pad", "flip", "vbitcast")


# Units, memories and flags


class Scope:
    """Its body runs on the block's cube unit, or on each of its two vector units."""

    def __init__(self, name: str) -> None:
        if str(name).lower() not in ("cube", "vector"):
            raise error(f"there is no unit {name!r}", 'use "Cube" or "Vector"')
        self._is_cube = name.lower() == "cube"

    def __enter__(self) -> None:
        builder().open_scope(self._is_cube, here())
        current().enter("scope")

    def __exit__(self, failure: object, *details: object) -> None:
        if failure is None:
            current().leave()


def _allocator(memory: _core.NpuMemory) -> Callable[..., Buffer]:
    def allocate(shape: Any, dtype: Any, scope: Any = None) -> Buffer:
        return Buffer(builder().allocate_in(memory, dtypes.dtype(dtype), lift_all(shape), here()))

    return allocate


def sync_block_set(id: Any) -> None:
    """Gives a count to each unit of the other kind."""
    builder().use_flag(True, lift(id), here())


def sync_block_wait(id: Any) -> None:
    """Takes a count from each unit of the other kind."""
    builder().use_flag(False, lift(id), here())


def _check_pipe(pipe: Any) -> None:
    if not str(pipe).startswith("PIPE_"):
        raise error(f"{pipe!r} is not a pipe", 'their names are like "PIPE_V" and "PIPE_MTE2"')


def rs(pipe: str) -> contextlib.nullcontext[None]:
    """Names the pipe of its body. Statements finish in order here, so pipes need no ordering."""
    _check_pipe(pipe)
    return contextlib.nullcontext()


def pipe_barrier(pipe: str) -> None:
    _check_pipe(pipe)


def set_flag(other: str, event_id: Any = 0) -> None:
    _check_pipe(other)


# Vector operations


def _size(size: Any) -> list[_core.Expr]:
    return [] if size is None else lift_all(size)


def _apply(name: str, out: Any, *inputs: Any) -> None:
    given = [operand(x) if isinstance(x, Buffer | Region) else lift(x) for x in inputs]
    builder().npu_apply(name, given, operand(out), here())


def _function(name: str, inputs: int) -> Callable[..., None]:
    def unary(A: Any, B: Any) -> None:
        _apply(name, B, A)

    def binary(A: Any, B: Any, C: Any) -> None:
        _apply(name, C, A, B)

    return unary if inputs == 1 else binary


def vbrc(src: Any, dst: Any) -> None:
    _apply("vbrc", dst, src)


def vexp2(A: Any, B: Any, Tmp: Any) -> None:
    operand(Tmp)
    _apply("vexp2", B, A)


def vlog2(A: Any, B: Any, Tmp: Any) -> None:
    operand(Tmp)
    _apply("vlog2", B, A)


def vclamp(src: Any, dst: Any, min_val: Any, max_val: Any) -> None:
    _apply("vclamp", dst, src, min_val, max_val)


def vcmp(A: Any, B: Any, C: Any, mode: str | None = None, *, cmp_mod: str | None = None) -> None:
    if (mode := mode or cmp_mod) not in _COMPARISONS:
        raise error(f"{mode!r} is not a comparison", f"use one of {', '.join(_COMPARISONS)}")
    _apply(f"vcmp {mode}", C, A, B)


def vselect(Cond: Any, A: Any, B: Any, Out: Any) -> None:
    _apply("vselect", Out, Cond, A, B)


def vcast(src: Any, dst: Any, size: Any = None, round_mode: str = "rint") -> None:
    """From float32 to float32, it rounds to a whole number."""
    rounding = member(_core.Rounding, round_mode, "rounding mode")
    builder().npu_cast(operand(src), operand(dst), _size(size), rounding, here())


def arange(dst: Any, strides: Any, offset: Any = 0) -> None:
    builder().npu_arange(operand(dst), lift_all(strides), lift(offset), here())


def _reduce(
    src: Any, dst: Any, dims: Any, reduce_mode: str, size: Any = None, clear: bool = True
) -> None:
    """`dst` keeps the rank."""
    names = {"prod": None} | {n.lower(): kind for n, kind in _core.Reduction.__members__.items()}
    if reduce_mode not in names:
        hint = f"use one of {', '.join(names)}"
        raise error(f"{reduce_mode!r} is not a supported reduction", hint)
    axes = [static_int(d, "`dims`") for d in (dims if isinstance(dims, list | tuple) else [dims])]
    operands = operand(src), operand(dst), axes, _size(size)
    branch = DynamicBranch(clear) if is_dynamic(clear) else StaticBranch(bool(clear))
    for clears, is_taken in ((True, branch.then), (False, branch.otherwise)):
        if is_taken():
            builder().npu_reduce(names[reduce_mode], *operands, clears, here())
    branch.end()


def _reduction(mode: str) -> Callable[..., None]:
    def reduction(
        buffer: Any, out: Any, dim: Any = -1, size: Any = None, clear: bool = True
    ) -> None:
        if mode.startswith("abs") and size is None and Buffer.of(buffer).scope() != "global":
            _apply("vabs", buffer, buffer)
        _reduce(buffer, out, dim, mode, size, clear)

    return reduction


# Copies and products


def _transfer(kind: _core.Transfer, src: Any, dst: Any, size: Any) -> None:
    builder().npu_copy(operand(src), operand(dst), _size(size), kind, here())


def _copy(src: Any, dst: Any, size: Any = None, **hints: Any) -> None:
    inspect.signature(tiles.copy).bind(src, dst, **hints)
    _transfer(_Transfer.STORE, src, dst, size)


def load_nd2nz(src: Any, dst: Any, size: Any = None) -> None:
    """A copy: the chip's tiled format cannot be observed."""
    _transfer(_Transfer.STORE, src, dst, size)


def store_fixpipe(
    src: Any,
    dst: Any,
    size: Any = None,
    enable_nz2nd: bool = False,
    channel_split: bool = False,
    pre_relu_mode: str = "",
) -> None:
    if pre_relu_mode not in ("", "relu"):
        raise error(f"{pre_relu_mode!r} is not a supported `pre_relu_mode`", 'use "" or "relu"')
    _transfer(_Transfer.STORE_AFTER_RELU if pre_relu_mode else _Transfer.STORE, src, dst, size)


def _atomic_add(dst: Any, src: Any, size: Any = None) -> None:
    if isinstance(src, Buffer | Region) or (size and isinstance(src, Expr)):
        _transfer(_Transfer.ADD_ATOMICALLY, src, dst, size)
    else:
        atomics.atomic_add(dst, src)


def _reshape(src: Any, dst: Any) -> Any:
    """Copies in row-major order. Given a shape, it is the main dialect's view."""
    if not isinstance(dst, Buffer | Region):
        return storage.reshape(src, dst)
    return builder().npu_reshape(operand(src), operand(dst), here())


def _gemm(
    A: Any,
    B: Any,
    C: Any,
    size: Any = None,
    initC: Any = False,
    a_transpose: bool = False,
    b_transpose: bool = False,
) -> None:
    """`C += op(A) @ op(B)`, or `C = ...` where `initC` holds. `size` is `[m, k, n]`."""
    flags = bool(a_transpose), bool(b_transpose), lift(initC)
    builder().npu_gemm(operand(A), operand(B), operand(C), _size(size), *flags, here())


# The names

_OWN_KEYWORDS = {"size", "initC", "a_transpose", "b_transpose", "dims", "reduce_mode"}


def _either(main: Callable[..., Any], own: Callable[..., Any]) -> Callable[..., Any]:
    """A name that both dialects have. The launch tells which is meant, or else a keyword does."""

    @functools.wraps(main)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        is_own = builder().in_npu_kernel() or not _OWN_KEYWORDS.isdisjoint(kwargs)
        return (own if is_own else main)(*args, **kwargs)

    return dispatch


def _names() -> dict[str, Any]:
    functions = {name: _function(name, n) for name, n in _core.vector_functions if " " not in name}
    by_hand = (vbrc, vexp2, vlog2, vclamp, vcmp, vselect, vcast)
    functions |= {function.__name__: function for function in by_hand}
    own = {function.__name__: function for function in (arange, load_nd2nz, store_fixpipe)}
    own |= {"store_nz2nd": load_nd2nz} | {name: unsupported(f"T.{name}") for name in _UNSUPPORTED}
    on_tiles: dict[str, Callable[..., Any]] = {"copy": _copy, "gemm": _gemm}
    atomic = {"atomic_add": _atomic_add, "atomic_addx4": _atomic_add}
    shared = on_tiles | atomic
    reducing = {"reduce": _reduce} | {
        f"reduce_{mode}": _reduction(mode) for mode in ("sum", "max", "min", "absmax", "abssum")
    }
    for name, function in (functions | shared | reducing).items():
        function.__name__ = function.__qualname__ = name.removesuffix("x4")

    names = functions | own | {"Scope": Scope, "rs": rs, "reshape": _reshape}
    names |= {f.__name__: f for f in (sync_block_set, sync_block_wait, pipe_barrier, set_flag)}
    names["wait_flag"] = set_flag
    names |= {f"npuir_{name.removeprefix('v')}": f for name, f in functions.items()}
    names |= {f"npuir_{name}": f for name, f in (functions | own | shared | reducing).items()}
    names |= {"npuir_dot": _gemm, "npuir_reshape": _reshape}
    for module, some in ((tiles, on_tiles), (atomics, atomic), (reductions, reducing)):
        names |= {name: _either(getattr(module, name), f) for name, f in some.items()}
    for name, memory in _core.NpuMemory.__members__.items():
        if memory != _core.NpuMemory.ANY:
            names["alloc_ub" if name == "UB" else f"alloc_{name}"] = _allocator(memory)
    return names


NAMES = _names()
"""What the language gains from this module, and what it replaces."""
