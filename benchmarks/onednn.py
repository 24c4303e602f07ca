"""oneDNN's two ways to multiply matrices of fp32 or of bytes, through its C interface."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from typing import Any

CPU, IN_ORDER, ANY_LAYOUT = 1, 1, 1
TYPES = {"torch.float32": 3, "torch.int32": 4, "torch.int8": 5, "torch.uint8": 6}
SOURCE, WEIGHTS, DESTINATION = 1, 33, 17
WEIGHTS_LAYOUT = 131


class Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


class OneDnn:
    def __init__(self, library: str) -> None:
        self._library = ctypes.CDLL(library)
        self._engine = self._create("engine", CPU, c_int64(0))
        self._stream = self._create("stream", self._engine, IN_ORDER)

    def ways(self, a: Any, b: Any, c: Any) -> list[Callable[[], None]]:
        """Calls that set `c` to `a @ b`. `b` may be a transposed view."""
        return [self._sgemm(a, b, c), self._primitive(a, b, c)]

    def ways_of_bytes(self, a: Any, b: Any, c: Any) -> list[Callable[[], None]]:
        """The same for uint8 times int8, where `b` is a transposed view that may be repacked."""
        sizes = [c_int64(size) for size in (*c.shape, a.shape[1])]
        x, y, z = ((c_void_p(t.data_ptr()), c_int64(max(t.stride()))) for t in (a, b, c))
        no_offset = byref(c_int(0))
        arguments = *b"NTF", *sizes, c_float(1), *x, 0, *y, 0, c_float(0), *z, no_offset
        return [lambda: self._call("gemm_u8s8s32", *arguments), self._primitive(a, b, c, True)]

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, f"dnnl_{name}")(*arguments):
            raise RuntimeError(f"dnnl_{name} failed with status {status}")

    def _create(self, kind: str, *arguments: Any, suffix: str = "") -> c_void_p:
        made = c_void_p()
        self._call(f"{kind}_create{suffix}", byref(made), *arguments)
        return made

    def _sgemm(self, a: Any, b: Any, c: Any) -> Callable[[], None]:
        orders = ord("N"), ord("N" if b.is_contiguous() else "T")
        sizes = [c_int64(size) for size in (*c.shape, a.shape[1])]
        x, y, z = ((c_void_p(t.data_ptr()), c_int64(max(t.stride()))) for t in (a, b, c))
        return lambda: self._call("sgemm", *orders, *sizes, c_float(1), *x, *y, c_float(0), *z)

    def _primitive(self, a: Any, b: Any, c: Any, repacks: bool = False) -> Callable[[], None]:
        def describe(matrix: Any, is_free: bool = False) -> c_void_p:
            given = 2, (c_int64 * 12)(*matrix.shape), TYPES[str(matrix.dtype)]
            if is_free:
                return self._create("memory_desc", *given, ANY_LAYOUT, suffix="_with_tag")
            strides = (c_int64 * 12)(*matrix.stride())
            return self._create("memory_desc", *given, strides, suffix="_with_strides")

        x, y, z = (self._memory(describe(t), t.data_ptr()) for t in (a, b, c))
        forms = describe(a), describe(b, repacks), None, describe(c)
        plan = self._create("matmul_primitive_desc", self._engine, *forms, None)
        if repacks:
            query = self._library.dnnl_primitive_desc_query_md
            query.restype = c_void_p
            form = c_void_p(query(plan, WEIGHTS_LAYOUT, 0))
            ends = describe(b), self._engine, form, self._engine
            given, y = y, self._memory(form, -1)  # oneDNN allocates it.
            reorder = self._create("reorder_primitive_desc", *ends, None)
            self._runner(reorder, {SOURCE: given, DESTINATION: y})()
        return self._runner(plan, {SOURCE: x, WEIGHTS: y, DESTINATION: z})

    def _memory(self, form: c_void_p, address: int) -> c_void_p:
        return self._create("memory", form, self._engine, c_void_p(address))

    def _runner(self, plan: c_void_p, roles: dict[int, c_void_p]) -> Callable[[], None]:
        primitive = self._create("primitive", plan)
        arguments = (Argument * len(roles))(*roles.items())

        def run() -> None:
            self._call("primitive_execute", primitive, self._stream, len(roles), arguments)
            self._call("stream_wait", self._stream)

        return run
