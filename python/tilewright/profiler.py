"""Timing kernels, and checking them on random inputs. Everything here needs torch."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable, Sequence
from enum import Enum
from typing import TYPE_CHECKING, Any

from tilewright import targets
from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.capture.values import is_dynamic
from tilewright.testing import torch_assert_close

if TYPE_CHECKING:
    from tilewright.compiler import JITKernel

quick = False
"""Whether a benchmark runs only once, as it always does on the simulator."""

_FLUSHED_BYTES = 256 << 20
_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "mean": lambda times: sum(times) / len(times),
    "median": lambda times: sorted(times)[len(times) // 2],
    "min": min,
    "max": max,
}


class TensorSupplyType(Enum):
    Integer = 1
    Uniform = 2
    Normal = 3
    Randn = 4
    Zero = 5
    One = 6
    Auto = 7


def get_tensor_supply(
    supply_type: TensorSupplyType = TensorSupplyType.Integer, device: str | None = None
) -> Callable[[Any], Any]:
    """A function from one of `kernel.params` to a random argument for it."""
    import torch

    def supply(param: Any) -> Any:
        dtype, kind = param.dtype, supply_type
        shape = list(param.shape) if isinstance(param, Buffer) else []
        if any(map(is_dynamic, shape)):
            raise error(f"{param!r} has a dynamic shape", "pass `input_tensors`")
        whole = dtype.is_integer or dtype == "bool"
        if kind is TensorSupplyType.Auto:
            kind = TensorSupplyType.Integer if whole else TensorSupplyType.Uniform

        values = torch.empty(shape, device=device or targets.torch_device())
        if dtype.bits < 8:
            packed = values[..., ::2].contiguous().random_(0, 256)
            return packed.to(torch.uint8).view(dtype.as_torch())
        if kind is TensorSupplyType.Integer:
            values.random_(0 if dtype.startswith(("uint", "bool")) else -2, 3)
        elif kind is TensorSupplyType.Uniform:
            values.uniform_(-1, 1)
        elif kind in (TensorSupplyType.Normal, TensorSupplyType.Randn):
            values.normal_(-1 if kind is TensorSupplyType.Normal else 0, 1)
        else:
            values.fill_(kind is TensorSupplyType.One)
        values = values.to(dtype.as_torch())
        return values if isinstance(param, Buffer) else values.item()

    return supply


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    _n_warmup: int = 0,
    _n_repeat: int = 0,
    quantiles: Sequence[float] | None = None,
    fast_flush: bool = True,
    backend: str = "event",
    return_mode: str = "mean",
    target: str | None = None,
) -> Any:
    """Milliseconds for one `fn()`. `warmup` and `rep` are budgets in milliseconds.

    On a GPU the L2 cache is flushed before each run. With `backend="cudagraph"` a run is a graph's
    replay, which leaves out the host's time; any other backend puts events around the call.
    """
    if return_mode not in _SUMMARIES:
        raise error(f"`return_mode` is {return_mode!r}", f"use one of {', '.join(_SUMMARIES)}")
    on_host = targets.is_on_host(target)
    measure = _time_on_host if on_host else _time_on_gpu
    if quick or targets.is_simulated(target):
        times = measure(fn, 1)
    else:
        fn()
        run = _as_graph(fn) if backend == "cudagraph" and not on_host else fn
        start = time.perf_counter()
        trials = len(measure(run, 1 if on_host else 5))
        estimate = (time.perf_counter() - start) * 1e3 / trials
        measure(run, _n_warmup or max(int(warmup / estimate), 1))
        times = measure(run, _n_repeat or max(int(rep / estimate), 1))

    if quantiles is None:
        return _SUMMARIES[return_mode](times)
    chosen = [sorted(times)[round(share * (len(times) - 1))] for share in quantiles]
    return chosen[0] if len(chosen) == 1 else chosen


def _time_on_host(run: Callable[[], Any], count: int) -> list[float]:
    return [max(seconds * 1e3, 1e-6) for seconds in timeit.repeat(run, number=1, repeat=count)]


def _time_on_gpu(run: Callable[[], Any], count: int) -> list[float]:
    import torch

    junk = torch.empty(_FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(count)]
    for before, after in pairs:
        junk.zero_()
        before.record()
        run()
        after.record()
    torch.cuda.synchronize()
    return [max(before.elapsed_time(after), 1e-6) for before, after in pairs]


def _as_graph(fn: Callable[[], Any]) -> Any:
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        fn()
    return graph.replay


class Profiler:
    """Runs a kernel on random inputs that fit its signature."""

    def __init__(self, kernel: JITKernel, supply_type: TensorSupplyType) -> None:
        self.func = kernel
        self.supply = get_tensor_supply(supply_type, targets.torch_device(kernel.target))

    def _get_inputs(self, with_output: bool = False) -> list[Any]:
        omitted = () if with_output else self.func.out_idx
        return [self.supply(p) for i, p in enumerate(self.func.params) if i not in omitted]

    def __call__(self, *args: Any) -> Any:
        return self.func(*args)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        def check(outputs: list[Any], expected: list[Any]) -> None:
            if len(outputs) != (count := len(expected)):
                raise AssertionError(f"{len(outputs)} outputs, but the reference has {count}")
            for output, wanted in zip(outputs, expected, strict=True):
                if wanted is not None:
                    torch_assert_close(output, wanted, rtol, atol, max_mismatched_ratio)

        self.manual_assert_close(reference_program, input_tensors, check)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        manual_check_prog: Callable[[list[Any], list[Any]], Any] | None = None,
    ) -> None:
        """`manual_check_prog` gets the list of the kernel's outputs, then the reference's."""
        if manual_check_prog is None:
            raise error("`manual_assert_close` needs `manual_check_prog`")
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        expected = as_list(reference_program(*inputs))
        manual_check_prog(as_list(self.func(*inputs)), expected)

    def assert_consistent(self, repeat: int = 10) -> None:
        """Fails unless runs on the same inputs agree to five digits."""
        inputs = self._get_inputs()
        first = as_list(self.func(*inputs))
        for _ in range(repeat):
            for again, output in zip(as_list(self.func(*inputs)), first, strict=True):
                torch_assert_close(
                    again, output, 1e-5, 1e-8, 0, base_name="a later run", ref_name="the first"
                )

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        backend: str = "event",
        quantiles: Sequence[float] | None = None,
        return_mode: str = "mean",
    ) -> Any:
        """Milliseconds for one call of the kernel, or of `func` on the same inputs."""
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        timed = func or self.func
        options = warmup, rep, n_warmup, n_repeat, quantiles, True, backend, return_mode
        return do_bench(lambda: timed(*inputs), *options, target=self.func.target)


def as_list(results: Any) -> list[Any]:
    if isinstance(results, tuple | list):
        return list(results)
    return [] if results is None else [results]
