"""Lets a program that says `cuda` or `npu` run on the device that we have."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable
from threading import Thread
from types import SimpleNamespace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilewright import targets
from tilewright.compat import npu

_DEVICE_IS_POSITIONAL = {torch.device, torch.Tensor.to, torch._C._nn._parse_to}
_PRODUCTS = {
    *(getattr(torch, name) for name in ("matmul", "mm", "bmm", "einsum")),
    *(getattr(torch.Tensor, name) for name in ("__matmul__", "matmul", "mm", "bmm")),
}
_NARROW = (torch.float16, torch.bfloat16)
_IS_CUDA = torch.Tensor.is_cuda.__get__


def map_devices(device: str, lazily: bool = False) -> None:
    """From here on, `npu` and `cuda` both mean `device`, which is `"cpu"` or `"cuda"`.

    Mapping slows every call of torch, so `lazily` it waits until `torch_npu`'s names are used.
    """

    @functools.cache
    def start() -> None:
        _map_generators(device)
        _map_loads(device)
        # A mode belongs to one thread, and torch steps out of it while it serves `backward`.
        for owner, name in ((torch.autograd, "_engine_run_backward"), (Thread, "_bootstrap_inner")):
            setattr(owner, name, _under_mapping(getattr(owner, name), device))
        DeviceMapping(device).__enter__()

    if device == "cpu":
        _imitate_cuda()
        torch.compile = _uncompiled
    npu.install(device, start)
    if not lazily:
        start()


def _under_mapping(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with DeviceMapping(device):
            return function(*args, **kwargs)

    return mapped


def _mapped(name: Any, device: str) -> Any:
    kind, colon, index = str(name).partition(":")
    if not isinstance(name, str | torch.device) or kind not in ("cuda", "npu"):
        return name
    npu.is_named |= kind == "npu"
    return device if device == "cpu" else device + colon + index


class DeviceMapping(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, it maps the devices that this thread's calls of torch name."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if "device" in kwargs:
            kwargs["device"] = _mapped(kwargs["device"], self.device)
        if func is torch.device and "type" in kwargs:
            args = [kwargs.pop("type"), *([kwargs.pop("index")] if "index" in kwargs else [])]
        if func in _DEVICE_IS_POSITIONAL:
            args = [_mapped(arg, self.device) for arg in args]
        if npu.is_named and func is torch.Tensor.__getitem__:
            args = args[0], npu.clamp_subscripts(*args)
        may_mix = npu.is_named and func in _PRODUCTS
        if may_mix and (mixed := npu.multiply_mixed(func, args, kwargs)) is not None:
            return mixed
        return _on_cpu(func, args, kwargs) if self.device == "cpu" else func(*args, **kwargs)


def _on_cpu(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    kwargs.pop("pin_memory", None)
    if isinstance(kwargs.get("device"), int):
        kwargs["device"] = "cpu"
    if func is torch.device:
        return func(*args[:1], **kwargs) if args[:1] == ["cpu"] else func(*args, **kwargs)
    if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
        return args[0]
    if func == _IS_CUDA:
        return not _called_by_torch()
    if func in _PRODUCTS and not kwargs:
        # torch's 16-bit loops are many times slower on a CPU than its float32 ones.
        dtypes = {arg.dtype for arg in args if isinstance(arg, torch.Tensor)}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in _NARROW:
            return func(*(a.float() if isinstance(a, torch.Tensor) else a for a in args)).to(dtype)
    return func(*args, **kwargs)


def _called_by_torch() -> bool:
    """torch itself must learn the truth, or it would reach for a driver that is not there."""
    frame = sys._getframe()
    while frame.f_back and (
        frame.f_globals is globals() or frame.f_code.co_name == "__torch_function__"
    ):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__")).partition(".")[0] == "torch"


def _map_generators(target: str) -> None:
    real = torch.Generator

    class AcceptsReal(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    class Generator(real, metaclass=AcceptsReal):  # type: ignore[misc, valid-type]
        def __new__(cls, device: Any = "cpu") -> Any:
            return real(_mapped(device, target))

    torch.Generator = Generator


def _map_loads(device: str) -> None:
    real = torch.load

    def load(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return real(file, _mapped(map_location, device), *args, **kwargs)

    torch.load = load


def _uncompiled(model: Any = None, **options: Any) -> Any:
    return _uncompiled if model is None else model


def _nothing(*args: Any, **kwargs: Any) -> None:
    pass


class _Stream(contextlib.nullcontext[None]):
    """Work on a CPU is done when its call returns, so there is nothing to wait for."""

    cuda_stream = 0
    __init__ = synchronize = wait_stream = wait_event = _nothing
    enter_result = None


class _Event:
    __init__ = synchronize = wait = _nothing

    def record(self, stream: Any = None) -> None:
        self.seconds = time.perf_counter()

    def elapsed_time(self, end: _Event) -> float:
        return max((end.seconds - self.seconds) * 1e3, 1e-6)


def _imitate_cuda() -> None:
    major, minor = targets.compute_capability()
    page = os.sysconf("SC_PAGE_SIZE")
    properties = SimpleNamespace(
        name=f"Tilewright stand-in for sm_{major}{minor}",
        major=major,
        minor=minor,
        total_memory=page * os.sysconf("SC_PHYS_PAGES"),
        multi_processor_count=targets.multiprocessors(),
        shared_memory_per_multiprocessor=233472,
    )
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "memory_allocated": 0,
        "max_memory_allocated": 0,
        "mem_get_info": (page * os.sysconf("SC_AVPHYS_PAGES"), properties.total_memory),
        "is_bf16_supported": True,
        "current_stream": _Stream(),
        "default_stream": _Stream(),
        "stream": _Stream(),
        "get_device_capability": (major, minor),
        "get_device_name": properties.name,
        "get_device_properties": properties,
    }
    idle = "set_device init synchronize empty_cache manual_seed manual_seed_all"
    idle += " set_per_process_memory_fraction reset_peak_memory_stats"
    _answer(torch.cuda, answers | dict.fromkeys(idle.split()))
    _answer(torch.cuda.nvtx, dict.fromkeys(["range_start", "range_end", "range_push", "range_pop"]))
    _answer(torch.cuda.profiler, dict.fromkeys(["start", "stop"]))
    torch.cuda.Stream, torch.cuda.Event = _Stream, _Event
    torch.cuda.device = type("device", (_Stream,), {})


def _answer(module: Any, answers: dict[str, Any]) -> None:
    """Makes each named function give its answer to everyone but torch."""

    def imitation(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        return lambda *args, **kwargs: real(*args, **kwargs) if _called_by_torch() else answer

    for name, answer in answers.items():
        setattr(module, name, imitation(getattr(module, name), answer))
