"""A device as a search uses it: to run a configuration, and to time it."""

from __future__ import annotations

import contextlib
import os
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any

from tilewright import _core, profiler, targets, tensors
from tilewright.autotuner.settings import Settings
from tilewright.capture.errors import error

_POLL_SECONDS = 1e-4


def find(target: Any, arguments: Sequence[Any]) -> Device | None:
    """Where a kernel for `target` runs on these arguments, if it can be timed there."""
    fixed = os.environ.get("TILEWRIGHT_TARGET") or targets.canonical(target)
    if targets.is_simulated(fixed) or not find_spec("torch"):
        return None
    import torch

    given = [x for x in arguments if hasattr(x, "__dlpack__")]
    if not all(isinstance(x, torch.Tensor) for x in given):
        return None
    if targets.is_on_host(fixed) or (given and not given[0].is_cuda):
        return Cpu(fixed or "cpu") if not fixed.startswith("cuda") else None
    if not _core.gpu_count() or not torch.cuda.is_available():
        return None
    return Gpu(given[0].device.index if given else tensors.current_gpu(), fixed or "cuda")


class Device:
    def __init__(self, model: str, target: str) -> None:
        self.name = f"{model}, as {target}"
        self._target = target

    def entered(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the launches so far have finished within that time. Raises their fault."""
        return True

    def time(self, run: Callable[[], Any], settings: Settings) -> float:
        options: dict[str, Any] = {"backend": settings.backend, "return_mode": "median"}
        budgets = settings.warmup, settings.rep
        return float(profiler.do_bench(run, *budgets, **options, target=self._target))


class Cpu(Device):
    def __init__(self, target: str) -> None:
        model = platform.machine()
        with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
            names = (line.partition(":")[2].strip() for line in lines if "model name" in line)
            model = next(names, model)
        threads = os.environ.get("TILEWRIGHT_THREADS") or len(os.sched_getaffinity(0))
        super().__init__(f"{model} with {threads} threads", target)


class Gpu(Device):
    def __init__(self, index: int, target: str) -> None:
        import torch

        self._cuda = torch.cuda
        self._index = index
        card = torch.cuda.get_device_properties(index)
        super().__init__(f"{card.name} with {card.multi_processor_count} multiprocessors", target)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with self._cuda.device(self._index):
            if self._cuda.is_current_stream_capturing():
                hint = "call the function once with these shapes before the capture"
                raise error("the autotuner cannot search while a CUDA graph is captured", hint)
            yield

    def wait(self, seconds: float | None = None) -> bool:
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while not self._cuda.current_stream().query():
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True
