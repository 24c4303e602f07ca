"""The weight permutation that programs with the MMA emitters take from BitBLAS."""

from __future__ import annotations

import dataclasses
from typing import Any

from tilewright.capture.dtypes import dtype
from tilewright.capture.errors import argument_error, error
from tilewright.compat.emitters import permuted_position

__all__ = ["LadderPermutate", "LadderPermutateConfig"]

_ROWS = 16
_ROW_BITS = 256


@dataclasses.dataclass(frozen=True)
class LadderPermutateConfig:
    M: int
    N: int
    datatype: Any = "float16"
    dequantize_bits: int = -1
    storage_dtype: Any = "float16"
    propagate_kind: str = "B"
    transpose_matrix: bool = True
    transform_kind: int = 2


class LadderPermutate:
    """Cuts a matrix into micro tiles, and orders each as an emitter of the same kind loads it."""

    def __init__(self, config: LadderPermutateConfig, *hints: Any, **named_hints: Any) -> None:
        self.config = config
        bits = dtype(config.datatype).bits
        if bits not in (8, 16) or config.dequantize_bits not in (-1, bits):
            raise error("`LadderPermutate` takes plain elements of 8 or 16 bits")
        if config.transform_kind not in (1, 2, 3):
            raise error(f"`transform_kind` is {config.transform_kind}, but must be 1, 2 or 3")
        if (config.propagate_kind, config.transpose_matrix) not in (("A", False), ("B", True)):
            hint = 'use `transpose_matrix=True` for "B", and `False` for "A"'
            raise error("`LadderPermutate` needs K to be the matrix's last dimension", hint)
        self._width = _ROW_BITS // bits
        if config.M % _ROWS or config.N % self._width:
            sizes = f"{config.M} x {config.N} is not made of whole tiles of {_ROWS} x {self._width}"
            raise error(f"a matrix of {sizes}")

    def __call__(self, matrix: Any) -> Any:
        config, width = self.config, self._width
        if tuple(matrix.shape) != (config.M, config.N):
            message = f"the matrix must have shape {config.M, config.N}, but has {(*matrix.shape,)}"
            raise argument_error(message)

        def position(element: int) -> Any:
            kind = int(config.transform_kind)
            return permuted_position(config.propagate_kind, kind, *divmod(element, width), width)

        grid = config.M // _ROWS, config.N // width
        tiles = matrix.reshape(grid[0], _ROWS, grid[1], width).swapaxes(1, 2).reshape(*grid, -1)
        return tiles[..., sorted(range(_ROWS * width), key=position)].reshape(*grid, _ROWS, width)

    forward = __call__
