"""Arithmetic on sizes."""

from __future__ import annotations

from typing import Any

from tilewright.language.scalars import ceildiv


def cdiv(a: Any, b: Any) -> Any:
    """The ceiling of `a / b`, for ints of any size and for symbols."""
    return -(-a // b) if isinstance(a, int) and isinstance(b, int) else ceildiv(a, b)


def next_power_of_2(x: int) -> int:
    return 1 << max(int(x) - 1, 0).bit_length()
