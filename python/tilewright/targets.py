"""The names of targets, and what programs may ask about the one in use."""

from __future__ import annotations

import os
import re
import sys
from functools import cache
from typing import Any

from tilewright import _core
from tilewright.capture.errors import error

_SIMULATED_MULTIPROCESSORS = 8

map_gpu = False
"""Whether `cuda` means the default target, as it must when all tensors are on the CPU."""


def canonical(target: Any) -> str:
    """Our spelling of ours or TileLang's. It is empty if the tensors' device is to decide."""
    text = "auto" if target is None else str(target)
    named = re.search(r"\b(auto|npuir|cuda|nvptx|sim|cpu|c|llvm)\b", text)
    if named is None:
        raise error(f"the target {text!r} is not supported", "use cuda, cpu or sim")
    if named[1] in ("auto", "npuir"):
        return ""
    kind = {"nvptx": "cuda", "c": "cpu", "llvm": "cpu"}.get(named[1], named[1])
    if kind == "cuda" and map_gpu:
        kind = default().partition(":")[0]
    architecture = re.search(r"(?<=\bcpu:)\w+" if kind == "cpu" else r"sm_\w+", text)
    return f"{kind}:{architecture[0]}" if architecture else kind


def default() -> str:
    """Where a kernel runs unless its tensors or its source say otherwise."""
    return os.environ.get("TILEWRIGHT_TARGET") or ("cuda" if _core.gpu_count() else "cpu")


def is_simulated(target: str | None = None) -> bool:
    return (target or default()).startswith("sim")


def is_on_host(target: str | None = None) -> bool:
    return not (target or default()).startswith("cuda")


def torch_device(target: str | None = None) -> str:
    return "cpu" if is_on_host(target) else "cuda"


def compute_capability(target: str | None = None) -> tuple[int, int]:
    target = target or default()
    if architecture := re.search(r"sm_(\d+)", target):
        return divmod(int(architecture[1]), 10)
    real = not is_on_host(target) and _core.gpu_count()
    return divmod(_core.describe_gpu(0)[0], 10) if real else (9, 0)


def multiprocessors() -> int:
    real = not is_on_host() and _core.gpu_count()
    return _core.describe_gpu(0)[1] if real else _SIMULATED_MULTIPROCESSORS


@cache
def nvrtc_folders() -> list[str]:
    """Where NVIDIA's wheels, which torch depends on, put NVRTC."""
    wheels = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")
    folders = (os.path.join(site, wheel) for site in sys.path for wheel in wheels)
    return [folder for folder in folders if os.path.isdir(folder)]
