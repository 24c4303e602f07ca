"""Layouts for `T.annotate_layout`. The compiler swizzles shared tiles by itself, so they matter
only to foreign code."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilewright.capture.dtypes import dtype as _dtype
from tilewright.language.layouts import Fragment as Fragment
from tilewright.language.layouts import Layout as Layout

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
    layout = Layout(buffer.shape, lambda *index: index)
    layout.swizzle_bytes = 0
    return layout


def _swizzled(most_bytes: int) -> Callable[..., Layout]:
    def make(buffer: Any, *args: Any, **kwargs: Any) -> Layout:
        def forward(*index: Any) -> tuple[Any, ...]:
            row_size = min(buffer.shape[-1], 8 * most_bytes // buffer.dtype.bits)
            return *index[:-2], *get_swizzle_layout(index[-2], index[-1], row_size, buffer.dtype)

        if len(buffer.shape) < 2:
            return make_linear_layout(buffer)
        layout = Layout(buffer.shape, forward)
        layout.swizzle_bytes = most_bytes
        return layout

    return make


make_swizzled_layout = make_full_bank_swizzled_layout = _swizzled(128)
make_half_bank_swizzled_layout, make_quarter_bank_swizzled_layout = _swizzled(64), _swizzled(32)
make_wgmma_swizzled_layout = make_volta_swizzled_layout = make_swizzled_layout
make_tcgen05mma_swizzled_layout = make_swizzled_layout


def make_mma_swizzle_layout(shared_buf: Any, is_smooth: bool = False) -> Layout:
    swizzled = not is_smooth and shared_buf.shape[-1] * shared_buf.dtype.bits % 512 == 0
    return make_swizzled_layout(shared_buf) if swizzled else make_linear_layout(shared_buf)
