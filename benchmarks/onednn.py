"""oneDNN's two ways to multiply fp32 matrices, through its C interface."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import byref, c_float, c_int, c_int64, c_void_p
from typing import Any

CPU, IN_ORDER, F32 = 1, 1, 3
SOURCE, WEIGHTS, DESTINATION = 1, 33, 17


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

    def _primitive(self, a: Any, b: Any, c: Any) -> Callable[[], None]:
        def describe(matrix: Any) -> c_void_p:
            shape, strides = (c_int64 * 12)(*matrix.shape), (c_int64 * 12)(*matrix.stride())
            return self._create("memory_desc", 2, shape, F32, strides, suffix="_with_strides")

        x, y, z = map(describe, (a, b, c))
        plan = self._create("matmul_primitive_desc", self._engine, x, y, None, z, None)
        primitive = self._create("primitive", plan)
        arguments = (Argument * 3)()
        for i, (role, form, t) in enumerate([(SOURCE, x, a), (WEIGHTS, y, b), (DESTINATION, z, c)]):
            memory = self._create("memory", form, self._engine, c_void_p(t.data_ptr()))
            arguments[i] = Argument(role, memory)

        def run() -> None:
            self._call("primitive_execute", primitive, self._stream, 3, arguments)
            self._call("stream_wait", self._stream)

        return run
