"""How a launch reaches tensors that have no DLPack exchange API: numpy's, and older torch's."""

from __future__ import annotations

import sys
from importlib.util import find_spec
from typing import Any

from tilewright.capture.dtypes import dtype, find_dtype


def _is_from(library: str, value: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(value).__mro__)


def export(tensor: Any) -> tuple[Any, str | None]:
    """A DLPack capsule that shares the tensor's memory, and its true type if that differs."""
    true_type = None
    if _is_from("torch", tensor):
        torch, tensor = sys.modules["torch"], tensor.detach()
        # Older releases give DLPack no floats of a byte or less.
        if tensor.is_floating_point() and tensor.itemsize == 1:
            true_type = find_dtype(tensor.dtype)
        return torch.utils.dlpack.to_dlpack(
            tensor.view(torch.uint8) if true_type else tensor
        ), true_type
    if _is_from("numpy", tensor) and _is_from("ml_dtypes", tensor.dtype.type(0)):
        true_type = find_dtype(tensor.dtype.name)
        if true_type is None or true_type.bits < 8:
            raise TypeError(f"numpy's {tensor.dtype} is not stored as a kernel would store it")
        tensor = tensor.view(f"uint{true_type.bits}")
    try:
        return tensor.__dlpack__(max_version=(1, 0)), true_type
    except TypeError:
        return tensor.__dlpack__(), true_type


def empty(like: Any, shape: list[int], type: str, device: str) -> tuple[Any, int]:
    """A new tensor and its address. It belongs to the library of `like`, if that is one we know."""
    if _is_from("cupy", like):
        with like.device:
            array = sys.modules["cupy"].empty(shape, type)
        return array, array.data.ptr
    if device != "cpu" or (not _is_from("numpy", like) and find_spec("torch")):
        import torch

        tensor = torch.empty(shape, dtype=dtype(type).as_torch(), device=device)
        return tensor, tensor.data_ptr()

    import numpy

    if dtype(type).lanes > 1:
        type = "uint8"
    elif not hasattr(numpy, type):
        import ml_dtypes  # noqa: F401 (It teaches numpy the narrow floats.)
    array = numpy.empty(shape, type)
    return array, array.ctypes.data


def current_stream(like: Any, gpu: int) -> int:
    if _is_from("cupy", like):
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu).ptr)
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_stream(gpu).cuda_stream) if torch else 0


def current_gpu() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0
