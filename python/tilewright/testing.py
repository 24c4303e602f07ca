"""Helpers for the tests of kernels."""

from __future__ import annotations

import functools
import operator
import sys
from importlib.util import find_spec
from typing import Any, NoReturn

from tilewright import targets


def main() -> NoReturn:
    """Runs pytest on the file that calls it."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    import random

    random.seed(seed)
    if find_spec("numpy"):
        import numpy

        numpy.random.seed(seed)
    if find_spec("torch"):
        import torch

        torch.manual_seed(seed)


def torch_assert_close(
    tensor_a: Any,
    tensor_b: Any,
    rtol: float = 1e-2,
    atol: float = 1e-3,
    max_mismatched_ratio: float = 0.001,
    verbose: bool = False,
    equal_nan: bool = True,
    base_name: str = "the first tensor",
    ref_name: str = "the second",
    **checks: bool,
) -> bool:
    """Fails if more than `max_mismatched_ratio` of the elements are not close."""
    import torch

    a, b = tensor_a.detach().double(), tensor_b.detach().to(tensor_a.device).double()
    if torch.broadcast_shapes(a.shape, b.shape).numel() != max(a.numel(), b.numel()):
        raise AssertionError(f"the shapes {tuple(a.shape)} and {tuple(b.shape)} differ")
    a, b = torch.broadcast_tensors(a, b)
    apart = ~torch.isclose(a, b, rtol=rtol, atol=atol, equal_nan=equal_nan)
    if (count := int(apart.sum())) > max_mismatched_ratio * apart.numel():
        first = tuple(apart.nonzero()[0].tolist())
        raise AssertionError(
            f"{count} of {apart.numel()} elements differ, where {max_mismatched_ratio:.2%} may; "
            f"at {first}, {base_name} has {a[first].item()} and {ref_name} has {b[first].item()}"
        )
    return True


def _skip_unless(holds: bool, reason: str) -> Any:
    import pytest

    return pytest.mark.skipif(not holds, reason=reason)


def requires_cuda(test: Any) -> Any:
    """Never skips: without a GPU, the CPU runs the kernels."""
    return test


requires_llvm = requires_cuda


def requires_package(*names: str) -> Any:
    found = all(name in sys.modules or find_spec(name) for name in names)
    return _skip_unless(found, f"needs {', '.join(names)}")


def requires_cuda_compute_version(
    major_version: int, minor_version: int = 0, mode: str = "ge"
) -> Any:
    holds = getattr(operator, mode)(targets.compute_capability(), (major_version, minor_version))
    return _skip_unless(holds, f"needs a compute capability {mode} {major_version}.{minor_version}")


requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")
