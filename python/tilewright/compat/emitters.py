"""TileLang's MMA emitters: a warp's steps on the tensor cores, written as macros.

A micro tile is 16 rows by `micro_size_k`. Each lane holds a few of its elements in consecutive
slots of a local buffer, as `mma.sync` wants them, and programs may rely on which.
"""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import tilewright.language as T
from tilewright.capture.buffers import whole_buffer
from tilewright.capture.errors import error

_WARP = 32
_ROWS = 16
_WORD_BITS = 32
_STEP_BITS = 256
"""Of one row of a micro tile."""


def place_of_slot(operand: str, lane: Any, slot: Any, width: int) -> tuple[Any, Any]:
    """The row and the column in a micro tile of `width` columns. B has a row for each N."""
    per_word = width * _WORD_BITS // _STEP_BITS
    word = slot // per_word
    row_half, column_half = (word % 2, word // 2) if operand == "A" else (word // 2, word % 2)
    return lane // 4 + 8 * row_half, (4 * column_half + lane % 4) * per_word + slot % per_word


def permuted_position(operand: str, kind: int, row: Any, column: Any, width: int) -> Any:
    """Where an element lies in a micro tile that the host has rearranged, counting row by row."""
    half, per_word = width // 2, width * _WORD_BITS // _STEP_BITS
    row_half, column_half = row // 8, column // half
    word = row_half + 2 * column_half if operand == "A" else 2 * row_half + column_half
    if kind == 2:  # The four 8 x 8 matrices that `ldmatrix` reads, one after another.
        return (8 * word + row % 8) * half + column % half
    if kind == 3:  # Each lane's slots, one lane after another.
        lane = 4 * (row % 8) + column % half // per_word
        return lane * half + word * per_word + column % per_word
    return row * width + column


@dataclasses.dataclass(eq=False)
class TensorCoreIntrinEmitter:
    a_dtype: Any = "float16"
    b_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    a_transposed: bool = False
    b_transposed: bool = False
    block_row_warps: int = 2
    block_col_warps: int = 2
    warp_row_tiles: int = 8
    warp_col_tiles: int = 8
    """With `warp_row_tiles`, the elements of the result that one warp has."""
    chunk: int = 16
    reduce_k: int = 1
    num_elems_per_byte: int = 1
    is_m_first: bool = False
    thread_var: Any = None

    M_DIM: ClassVar[int] = _ROWS
    N_DIM: ClassVar[int] = _ROWS
    WARP_SIZE: ClassVar[int] = _WARP

    def __post_init__(self) -> None:
        bits = T.dtype(self.a_dtype).bits
        if bits > _WORD_BITS:
            raise error(f"the MMA emitters do not support {self.a_dtype}")
        if T.dtype(self.b_dtype).bits != bits or self.num_elems_per_byte != 1:
            raise error("the MMA emitters need A and B to have elements of one width")
        for name in ("warp_row_tiles", "warp_col_tiles"):
            if (size := getattr(self, name)) <= 0 or size % _ROWS:
                raise error(f"`{name}` is {size}, but must be a multiple of {_ROWS}")
        self.micro_size_x = self.micro_size_y = _ROWS
        self.micro_size_k = self.k_dim = _STEP_BITS // bits
        if self.chunk <= 0 or self.chunk % self.micro_size_k:
            message = f"`chunk` is {self.chunk}, but a step on {self.a_dtype} takes {self.k_dim}"
            raise error(message, "use a multiple of that")
        self.warp_rows = self.warp_row_tiles // _ROWS
        self.warp_cols = self.warp_col_tiles // _ROWS
        self.local_size_a = self.local_size_b = _ROWS * self.micro_size_k // _WARP
        self.local_size_out = _ROWS * _ROWS // _WARP
        self.threads = _WARP * self.block_row_warps * self.block_col_warps * self.reduce_k

    def get_thread_binding(self) -> Any:
        return T.get_thread_binding() if self.thread_var is None else self.thread_var

    def extract_thread_binding(
        self, thread_id: Any, is_m_first: bool | None = None
    ) -> tuple[Any, Any, Any]:
        """The lane, the warp's column and the warp's row."""
        lane, warp = thread_id % _WARP, thread_id // _WARP
        rows, columns = self.block_row_warps, self.block_col_warps
        if self.is_m_first if is_m_first is None else is_m_first:
            return lane, warp % columns, warp // columns % rows
        return lane, warp // rows % columns, warp % rows

    def ldmatrix_a(self, A_local_buf: Any, A_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        lane, _, warp = self.extract_thread_binding(self.get_thread_binding())
        self._load("A", A_local_buf, A_shared_buf, lane, warp, self.warp_rows, ki, rk)

    def ldmatrix_b(self, B_local_buf: Any, B_shared_buf: Any, ki: Any, rk: Any = 0) -> None:
        lane, warp, _ = self.extract_thread_binding(self.get_thread_binding())
        self._load("B", B_local_buf, B_shared_buf, lane, warp, self.warp_cols, ki, rk)

    @T.macro
    def _load(
        self,
        operand: str,
        local: Any,
        shared: Any,
        lane: Any,
        warp: Any,
        tiles: int,
        ki: Any,
        rk: Any,
    ) -> None:
        slots, run = self.local_size_a, self._run_length(operand)
        _require_slots(local, tiles * slots)
        for tile in T.unroll(tiles):
            for first in T.unroll(slots // run):
                for offset in T.vectorized(run):
                    local[tile * slots + first * run + offset] = self._element(
                        operand,
                        shared,
                        warp * tiles + tile,
                        rk * (self.chunk // self.k_dim) + ki,
                        lane,
                        first * run + offset,
                    )

    def _run_length(self, operand: str) -> int:
        """How many slots in a row hold neighbours in memory."""
        return self.local_size_a // 4

    def _is_k_first(self, operand: str) -> bool:
        return self.a_transposed if operand == "A" else not self.b_transposed

    def _element(
        self, operand: str, shared: Any, tile: Any, step: Any, lane: Any, slot: Any
    ) -> Any:
        row, column = place_of_slot(operand, lane, slot, self.k_dim)
        index = tile * _ROWS + row, step * self.k_dim + column
        return shared[index[::-1] if self._is_k_first(operand) else index]

    def _multiplied_types(self) -> tuple[Any, Any]:
        return T.dtype(self.a_dtype), T.dtype(self.b_dtype)

    @T.macro
    def mma(self, A_local_buf: Any, B_local_buf: Any, C_local_buf: Any, k_inner: Any = 0) -> None:
        a_type, b_type = self._multiplied_types()
        _require_slots(C_local_buf, self.warp_rows * self.warp_cols * self.local_size_out)
        for i in T.unroll(self.warp_rows):
            # An instruction covers half of the columns of a micro tile.
            for half in T.unroll(2 * self.warp_cols):
                T.ptx_mma(
                    self.accum_dtype, f"m16n8k{_STEP_BITS // a_type.bits}", "row", "col",
                    a_type, b_type, self.accum_dtype,
                    A_local_buf.data, i * self.local_size_a,
                    B_local_buf.data, half * (self.local_size_b // 2),
                    C_local_buf.data, (2 * self.warp_cols * i + half) * (self.local_size_out // 2),
                    False,
                )  # fmt: skip

    @T.macro
    def stmatrix(self, C_local_buf: Any, C_buf: Any, pid_m: Any = None, pid_n: Any = None) -> None:
        lane, warp_n, warp_m = self.extract_thread_binding(self.get_thread_binding())
        top = ((0 if pid_m is None else pid_m) * self.block_row_warps + warp_m) * self.warp_rows
        left = ((0 if pid_n is None else pid_n) * self.block_col_warps + warp_n) * self.warp_cols
        if len(whole_buffer(C_buf).shape) not in (2, 4):
            raise error(f"`stmatrix` stores to 2 or 4 dimensions, but {C_buf!r} has neither")
        for tile in T.unroll(self.warp_rows * self.warp_cols):
            i, j = top + tile // self.warp_cols, left + tile % self.warp_cols
            for pair in T.unroll(4):
                for offset in T.vectorized(2):
                    m, n = lane // 4 + 8 * (pair % 2), 8 * (pair // 2) + 2 * (lane % 4) + offset
                    if len(C_buf.shape) == 4:
                        C_buf[i, j, m, n] = C_local_buf[8 * tile + 2 * pair + offset]
                    else:
                        C_buf[_ROWS * i + m, _ROWS * j + n] = C_local_buf[
                            8 * tile + 2 * pair + offset
                        ]


@dataclasses.dataclass(eq=False)
class TensorCoreIntrinEmitterWithLadderTransform(TensorCoreIntrinEmitter):
    """An operand of a kind above 0 is a matrix of micro tiles, as `LadderPermutate` gives it."""

    transform_kind_a: int = 0
    transform_kind_b: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        for operand in "AB":
            if (kind := self._kind(operand)) not in range(4):
                raise error(f"the transform of {operand} is of kind {kind}, but must be 0 to 3")
            if kind and self._is_k_first(operand):
                hint = "set `a_transposed=False` for A, or `b_transposed=True` for B"
                raise error(f"a transformed {operand} must have K as its last dimension", hint)

    def _kind(self, operand: str) -> int:
        return int(self.transform_kind_a if operand == "A" else self.transform_kind_b)

    def _run_length(self, operand: str) -> int:
        return self.local_size_a if self._kind(operand) == 3 else super()._run_length(operand)

    def _element(
        self, operand: str, shared: Any, tile: Any, step: Any, lane: Any, slot: Any
    ) -> Any:
        if (kind := self._kind(operand)) == 0:
            return super()._element(operand, shared, tile, step, lane, slot)
        if kind == 3:
            return shared[tile, step, lane // 2, lane % 2 * self.local_size_a + slot]
        place = place_of_slot(operand, lane, slot, self.k_dim)
        position = permuted_position(operand, kind, *place, self.k_dim)
        return shared[tile, step, position // self.k_dim, position % self.k_dim]


class INT4TensorCoreIntrinEmitter(TensorCoreIntrinEmitter):
    """Its types are given as int8 and its sizes in bytes, but a byte is two signed 4-bit values."""

    def _multiplied_types(self) -> tuple[Any, Any]:
        if super()._multiplied_types() != ("int8", "int8"):
            raise error(f"the INT4 emitters take int8 storage, not {self.a_dtype}")
        return T.dtype("int4"), T.dtype("int4")


class INT4TensorCoreIntrinEmitterWithLadderTransform(
    TensorCoreIntrinEmitterWithLadderTransform, INT4TensorCoreIntrinEmitter
):
    pass


def _require_slots(local: Any, count: int) -> None:
    if whole_buffer(local).scope() != "local" or len(local.shape) != 1 or local.shape[0] < count:
        raise error(f"{local!r} must come from `T.alloc_local({count}, ...)`")


__all__ = [
    "INT4TensorCoreIntrinEmitter",
    "INT4TensorCoreIntrinEmitterWithLadderTransform",
    "TensorCoreIntrinEmitter",
    "TensorCoreIntrinEmitterWithLadderTransform",
]
