"""Operations on tiles, whose work the threads share."""

from __future__ import annotations

from enum import IntEnum
from typing import Any

from tilewright import _core
from tilewright.capture.buffers import operand, whole_buffer
from tilewright.capture.errors import error, here
from tilewright.capture.trace import builder
from tilewright.capture.values import Expr, lift, lift_all, member
from tilewright.language.layouts import thread_map

__all__ = [
    "GemmWarpPolicy", "c2d_im2col", "clear", "copy", "fill", "gemm", "im2col", "transpose",
    "wgmma_gemm",
]  # fmt: skip


def copy_flags(completion: _core.Completion, eviction: Any, loop_layout: Any) -> _core.CopyFlags:
    flags = _core.CopyFlags()
    flags.completion = completion
    if eviction is not None:
        flags.eviction = member(_core.Eviction, eviction, "eviction policy")
    if loop_layout is not None:
        flags.place(thread_map(loop_layout))
    return flags


def copy(
    src: Any,
    dst: Any,
    coalesced_width: Any = None,
    disable_tma: bool = False,
    eviction_policy: Any = None,
    *,
    prefer_instruction: Any = None,
    loop_layout: Any = None,
    annotations: Any = None,
) -> None:
    """Copies with a cast. An element stands for the corner of a tile shaped like the other side."""
    flags = copy_flags(_core.Completion.IN_ORDER, eviction_policy, loop_layout)
    flags.allow_tma = not disable_tma
    builder().copy_as(operand(src), operand(dst), flags, here())


def fill(buffer: Any, value: Any) -> None:
    builder().fill(operand(buffer), lift(value), here())


def clear(buffer: Any) -> None:
    fill(buffer, 0)


def transpose(src: Any, dst: Any) -> None:
    builder().transpose(operand(src), operand(dst), here())


def im2col(
    img: Any,
    col: Any,
    nhw_step: Any,
    c_step: Any,
    kernel: Any,
    stride: Any,
    dilation: Any,
    pad: Any,
    eviction_policy: Any = None,
) -> None:
    """Fills `col` with one block of the patch matrix of an NHWC image."""
    if len(whole_buffer(img).shape) != 4 or len(whole_buffer(col).shape) != 2:
        raise error(f"im2col takes an image of rank 4 and a tile of rank 2: {img!r}, {col!r}")
    _, height, width, channels = img.shape
    reach = dilation * (kernel - 1) + 1
    rows, columns = ((size + 2 * pad - reach) // stride + 1 for size in (height, width))

    i, j = map(Expr, builder().open_parallel(lift_all(col.shape), here()))
    pixel, entry = nhw_step * col.shape[0] + i, c_step * col.shape[1] + j
    tap = entry // channels
    y = pixel // columns % rows * stride + tap // kernel * dilation - pad
    x = pixel % columns * stride + tap % kernel * dilation - pad
    value = img[pixel // (rows * columns), y, x, entry % channels]
    col[i, j] = Expr(_core.select(lift(tap < kernel * kernel), value.native, lift(0)))
    builder().close()


c2d_im2col = im2col


class GemmWarpPolicy(IntEnum):
    """A hint: whether warps split the accumulator both ways, by rows or by columns."""

    Square = 0
    FullRow = 1
    FullCol = 2


def gemm(
    A: Any,
    B: Any,
    C: Any,
    transpose_A: bool = False,
    transpose_B: bool = False,
    policy: int = GemmWarpPolicy.Square,
    clear_accum: Any = False,
    k_pack: int = 1,
    wg_wait: int = 0,
) -> None:
    """`C += op(A) @ op(B)`, or `C = ...` where `clear_accum` holds."""
    if policy not in tuple(GemmWarpPolicy):
        raise error(f"{policy!r} is not a T.GemmWarpPolicy")
    flags = bool(transpose_A), bool(transpose_B), lift(clear_accum), int(policy)
    builder().gemm(operand(A), operand(B), operand(C), *flags, wg_wait != 0, here())
    if wg_wait > 0:
        builder().instruct(_core.Intrinsic.GEMM_WAIT, [lift(wg_wait)], here())


def wgmma_gemm(*args: Any, **kwargs: Any) -> None:
    """`T.gemm` that only starts, and closes a group for `T.wait_wgmma` to count."""
    kwargs["wg_wait"] = -1
    gemm(*args, **kwargs)
