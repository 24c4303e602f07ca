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

simulate_gpu = False
"""Whether `cuda` means the simulator, as it must when the program's tensors are all on the CPU."""


def canonical(target: Any) -> str:
    """Our spelling of ours or TileLang's. It is empty if the tensors' device is to decide."""
    text = "auto" if target is None else str(target)
    named = re.search(r"\b(auto|cuda|nvptx|sim|cpu|c|llvm)\b", text)
    if named is None:
        raise error(f"the target {text!r} is not supported", "use cuda or sim")
    if named[1] == "auto":
        return ""
    kind = "cuda" if named[1] in ("cuda", "nvptx") and not simulate_gpu else "sim"
    architecture = re.search(r"sm_\w+", text)
    return f"{kind}:{architecture[0]}" if architecture else kind


def default() -> str:
    """Where a kernel runs unless its tensors or its source say otherwise."""
    return os.environ.get("TILEWRIGHT_TARGET") or ("cuda" if _core.gpu_count() else "sim")


def is_simulated(target: str | None = None) -> bool:
    return not (target or default()).startswith("cuda")


def torch_device(target: str | None = None) -> str:
    return "cpu" if is_simulated(target) else "cuda"


def compute_capability(target: str | None = None) -> tuple[int, int]:
    target = target or default()
    if architecture := re.search(r"sm_(\d+)", target):
        return divmod(int(architecture[1]), 10)
    real = not is_simulated(target) and _core.gpu_count()
    return divmod(_core.describe_gpu(0)[0], 10) if real else (9, 0)


def multiprocessors() -> int:
    real = not is_simulated() and _core.gpu_count()
    return _core.describe_gpu(0)[1] if real else _SIMULATED_MULTIPROCESSORS


@cache
def nvrtc_folders() -> list[str]:
    """Where NVIDIA's wheels, which torch depends on, put NVRTC."""
    wheels = ("nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib")
    folders = (os.path.join(site, wheel) for site in sys.path for wheel in wheels)
    return [folder for folder in folders if os.path.isdir(folder)]
