"""Compiling a traced function, and the kernel object that results."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tilewright import _core, prelude, targets, tensors, torch_compile
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.capture.functions import PrimFunc
from tilewright.capture.values import Expr, describe
from tilewright.explanation import Explanation
from tilewright.options import to_options
from tilewright.profiler import Profiler, TensorSupplyType


class JITKernel(_core.Launcher):
    """A compiled function. Calling it launches it on the current stream and returns its outputs.

    With no target, it is compiled for the GPU if there is one, and for the CPU when it is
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
        self.out_idx = output_positions(func, out_idx)
        self._options = to_options(pass_configs)
        self._options.prelude = prelude.from_flags(compile_flags)
        self._options.takes_any_shape = "npuir" in str(target)
        self._program = func.program.configured(self.out_idx, self._options)
        self._target = targets.canonical(target)
        super().__init__(self._program, self.out_idx)
        self._code = _core.compile(self._program, self._target, targets.nvrtc_folders())
        torch_compile.register(self)

    def __call__(self, *arguments: Any) -> Any:
        """`torch.compile` follows this method. Python calls the native one in its place."""
        if "torch._dynamo" in sys.modules and torch_compile.is_tracing():
            return torch_compile.call_kernel(self, arguments)
        return super().__call__(*arguments)

    def __deepcopy__(self, memo: Any) -> JITKernel:
        """As with a function, a copy of what holds it shares it."""
        return self

    def __init_subclass__(cls) -> None:
        if cls.__call__ is JITKernel.__call__:
            _core.call_natively(cls)

    @property
    def written_inputs(self) -> list[int]:
        """The positions, among a call's arguments, of the tensors that the kernel writes to."""
        flags = [flag for i, flag in enumerate(self._program.written) if i not in self.out_idx]
        return [position for position, flag in enumerate(flags) if flag]

    @property
    def report(self) -> _core.Report:
        """The binary, its registers and shared memory, and what compiling it cost."""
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

    def export(self, folder: str | os.PathLike[str], name: str | None = None) -> list[Path]:
        """Writes a header, and C, cubins or WebAssembly that run the kernel with no Tilewright.

        Files and C names start with `name`, by default the kernel's. Gives the files' paths.
        """
        return [Path(path) for path in self._code.export(os.fspath(folder), name or "")]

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

    def _fill(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """A launch whose outputs the caller has allocated."""
        arguments = list(inputs)
        for position, output in sorted(zip(self.out_idx, outputs, strict=True)):
            arguments.insert(position, output)
        self._filler(*arguments)

    @functools.cached_property
    def _filler(self) -> _core.Launcher:
        return _Filler(self)

    # The launcher asks these two on its first call for each kind of device.

    def _compile_for(self, on_gpu: bool) -> _core.Code:
        fixed = self._target or os.environ.get("TILEWRIGHT_TARGET")
        if fixed or on_gpu != targets.is_on_host(self.target):
            return self._code
        return _core.compile(self._program, "cuda" if on_gpu else "cpu", targets.nvrtc_folders())

    def _default_gpu(self) -> int:
        return -1 if targets.is_on_host(self.target) else tensors.current_gpu()


_core.call_natively(JITKernel)


class _Filler(_core.Launcher):
    """Runs a kernel's code, and takes its outputs as arguments."""

    def __init__(self, kernel: JITKernel) -> None:
        super().__init__(kernel.prim_func.program.configured([], kernel._options), [])
        self._compile_for, self._default_gpu = kernel._compile_for, kernel._default_gpu


def input_params(func: PrimFunc, out_idx: int | Sequence[int] | None) -> list[Buffer | Expr]:
    outputs = output_positions(func, out_idx)
    return [param for i, param in enumerate(func.params) if i not in outputs]


def output_positions(func: PrimFunc, out_idx: int | Sequence[int] | None) -> list[int]:
    if out_idx is None or out_idx is func.outputs:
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


def forbid_compiling(forbidden: bool = True) -> None:
    """While this is on, whatever would compile a kernel, in any thread, raises a `CompileError`."""
    _core.forbid_compiling(bool(forbidden))
