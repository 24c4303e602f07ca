"""Compiling a traced function, and the kernel object that results."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright import _core, targets, tensors
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.capture.functions import PrimFunc
from tilewright.capture.values import describe
from tilewright.explanation import Explanation
from tilewright.options import to_options
from tilewright.profiler import Profiler, TensorSupplyType


class JITKernel(_core.Launcher):
    """A compiled function. Calling it launches it on the current stream and returns its outputs.

    With no target, it is compiled for the GPU if there is one, and for the simulator when it is
    first given CPU tensors.
    """

    def __init__(
        self,
        func: PrimFunc,
        out_idx: int | Sequence[int] | None = None,
        execution_backend: Any = None,
        target: Any = None,
        target_host: Any = None,
        verbose: Any = None,
        pass_configs: Mapping[str, Any] | None = None,
        compile_flags: Any = None,
    ) -> None:
        if not isinstance(func, PrimFunc):
            raise error(f"expected a function made by @T.prim_func, but got {describe(func)}")
        self.prim_func = func
        self.params = func.params
        self.out_idx = _outputs(func, out_idx)
        self._program = func.program.configured(self.out_idx, to_options(pass_configs))
        self._target = targets.canonical(target)
        super().__init__(self._program, self.out_idx)
        self._code = _core.compile(self._program, self._target, targets.nvrtc_folders())

    @property
    def report(self) -> _core.Report:
        """The cubin, its registers and shared memory, and what compiling it cost."""
        return self._code.report

    @property
    def target(self) -> str:
        return self.report.target

    @property
    def remarks(self) -> list[str]:
        """The slower forms that the compiler had to choose, each with its line."""
        return self.report.remarks

    def explain(self, *arguments: Any) -> Explanation:
        """What became of each line, and of registers and shared memory. It needs no GPU.

        The simulator counts memory traffic on copies of the arguments, or without any, on zeros.
        """
        text, html = self._explain(self._code, *arguments)
        return Explanation(text.decode(errors="replace"), html.decode(errors="replace"))

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self.report.source

    kernel_source = property(get_kernel_source)

    def get_host_source(self) -> str:
        """No host code is generated. This is the program that the runtime interprets instead."""
        return str(self._program)

    def get_profiler(
        self, tensor_supply_type: TensorSupplyType = TensorSupplyType.Auto
    ) -> Profiler:
        return Profiler(self, tensor_supply_type)

    def get_tuner_result(self) -> dict[str, Any]:
        raise error("this kernel did not come from the autotuner")

    # The launcher asks these two on its first call for each kind of device.

    def _compile_for(self, on_gpu: bool) -> _core.Code:
        fixed = self._target or os.environ.get("TILEWRIGHT_TARGET")
        if fixed or on_gpu != targets.is_simulated(self.target):
            return self._code
        return _core.compile(self._program, "cuda" if on_gpu else "sim", targets.nvrtc_folders())

    def _default_gpu(self) -> int:
        return -1 if targets.is_simulated(self.target) else tensors.current_gpu()


def _outputs(func: PrimFunc, out_idx: int | Sequence[int] | None) -> list[int]:
    if out_idx is None:
        return func.outputs
    name, count = func.program.name, len(func.params)
    if func.outputs:
        raise error(f"`{name}` makes its outputs with `T.empty`, so it takes no `out_idx`")
    positions: list[int] = []
    for index in out_idx if isinstance(out_idx, Sequence) else [out_idx]:
        if not isinstance(index, int) or not -count <= index < count:
            raise error(f"`out_idx` has {index!r}, but `{name}` has {count} parameters")
        if not isinstance(func.params[index], Buffer):
            raise error(f"`out_idx` names `{func.params[index]}`, which is not a tensor")
        if index % count in positions:
            raise error(f"`out_idx` names {func.params[index]!r} twice")
        positions.append(index % count)
    return positions


def compile(func: PrimFunc, *args: Any, **options: Any) -> JITKernel:
    """Compiles `func`, with the arguments of `JITKernel`. It needs no GPU, whatever the target."""
    return JITKernel(func, *args, **options)
