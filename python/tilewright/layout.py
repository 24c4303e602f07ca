"""Layouts for `T.annotate_layout`. They are hints: the compiler swizzles shared tiles by itself."""

from __future__ import annotations

from typing import Any

from tilewright.capture.dtypes import dtype as _dtype
from tilewright.language.hints import Fragment as Fragment
from tilewright.language.hints import Layout as Layout

_PIECE_BITS = 128
_PIECES_ACROSS_BANKS = 8


def get_swizzle_layout(
    row: Any, column: Any, row_size: int, dtype: Any, swizzle_bytes: int | None = None
) -> tuple[Any, Any]:
    """Permutes the 16-byte pieces of a row, so that eight rows of one piece share no bank."""
    piece = _PIECE_BITS // _dtype(dtype).bits
    pieces = swizzle_bytes // 16 if swizzle_bytes else max(row_size // piece, 1)
    period = min(pieces & -pieces, _PIECES_ACROSS_BANKS)
    turn = row // (_PIECES_ACROSS_BANKS // period) % period
    return row, ((column // piece) ^ turn) * piece + column % piece


def make_linear_layout(buffer: Any) -> Layout:
    return Layout(buffer.shape, lambda *index: index)


def make_swizzled_layout(buffer: Any, *args: Any, **kwargs: Any) -> Layout:
    def forward(*index: Any) -> tuple[Any, ...]:
        return *index[:-2], *get_swizzle_layout(
            index[-2], index[-1], buffer.shape[-1], buffer.dtype
        )

    return Layout(buffer.shape, forward) if len(buffer.shape) > 1 else make_linear_layout(buffer)


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Layout:
    swizzled = not is_smooth and shared_buf.shape[-1] * shared_buf.dtype.bits % 512 == 0
    return make_swizzled_layout(shared_buf) if swizzled else make_linear_layout(shared_buf)


make_wgmma_swizzled_layout = make_volta_swizzled_layout = make_swizzled_layout
make_full_bank_swizzled_layout = make_half_bank_swizzled_layout = make_swizzled_layout
make_quarter_bank_swizzled_layout = make_tcgen05mma_swizzled_layout = make_swizzled_layout
