"""Short ways to run a few lines as a kernel, and to expect an error."""

import contextlib
import linecache
import random
import re

import pytest
import torch

import tilewright
import tilewright.language as T
from tilewright import ops

THREADS = [1, 7, 32, 45, 64, 96, 128, 160, 256, 384, 1024]
WARPS = [32, 64, 96, 128, 192, 256, 384]
HOMES = [T.alloc_shared, T.alloc_fragment]
TYPES = [torch.int8, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32]


def run(*tensors, threads=1, blocks=1, pass_configs=None):
    """Runs the decorated function as the body of a launch, on `tensors`, at once.

    The function's name then stands for the last tensor.
    """
    return _running(tensors, blocks, threads=threads, pass_configs=pass_configs)


def run_on_npu(*tensors, blocks=1):
    """As `run`, for an NPU. The function takes the block's and the vector unit's index first."""
    return _running(tensors, blocks, target="npuir")


def _running(tensors, blocks, threads=None, target=None, pass_configs=None):
    padded = [*tensors, *[None] * (4 - len(tensors))]
    types = [T.Tensor(1) if t is None else T.Tensor(tuple(t.shape), t.dtype) for t in padded]

    def decorate(body):
        inlined = T.macro(body)

        @T.prim_func
        def kernel(A: types[0], B: types[1], C: types[2], D: types[3]):
            given = [A, B, C, D][: len(tensors)]
            if target == "npuir":
                with T.Kernel(blocks, is_npu=True) as (cid, vid):
                    inlined(cid, vid, *given)
            else:
                with T.Kernel(blocks, threads=threads):
                    inlined(*given)

        tilewright.compile(kernel, target=target, pass_configs=pass_configs)(*padded)
        return tensors[-1]

    return decorate


def sweep(quick=2, cases=24, **axes):
    """Parametrises a test by a fixed random sample of the combinations, in which every value of an
    axis occurs about equally often. All but the first `quick` run only with `--full`."""

    def label(value):
        text = getattr(value, "__name__", str(value))
        return text.removeprefix("torch.").removeprefix("alloc_").replace(" ", "")

    def decorate(test):
        rng = random.Random(test.__name__)
        columns = [
            [i for _ in range(cases) for i in rng.sample(range(len(axis)), len(axis))][:cases]
            for axis in axes.values()
        ]
        sample = []
        for number, choice in enumerate(dict.fromkeys(zip(*columns, strict=True))):
            values = [axis[i] for axis, i in zip(axes.values(), choice, strict=True)]
            marks = [pytest.mark.full] * (number >= quick)
            sample.append(pytest.param(*values, id="-".join(map(label, values)), marks=marks))
        return pytest.mark.parametrize(list(axes), sample)(test)

    return decorate


def elementwise(function, *inputs, dtype=None):
    """`function` of the elements of one-dimensional tensors, computed by a kernel."""
    out = torch.empty(len(inputs[0]), dtype=dtype or inputs[0].dtype)

    @run(*inputs, out, threads=32)
    def result(*tensors):
        for i in T.Parallel(len(out)):
            tensors[-1][i] = function(*[tensor[i] for tensor in tensors[:-1]])

    return result


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def small(*shape, dtype=torch.float32):
    """Whole numbers so small that sums and products of them are exact in every type."""
    return torch.randint(-2, 3, shape).to(dtype)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def assert_no_remarks(call, monkeypatch):
    """About the kernels that the operators in `call` would need on Hopper."""
    with monkeypatch.context() as patch:
        patch.setenv("TILEWRIGHT_TARGET", "cuda:sm_90a")
        assert ops.precompile(call) == []


@contextlib.contextmanager
def compiling_forbidden():
    tilewright.forbid_compiling()
    try:
        yield
    finally:
        tilewright.forbid_compiling(False)


@contextlib.contextmanager
def fails(pattern, kind=tilewright.CompileError):
    """Expects an error that matches `pattern`, at a line that ends with the comment `# <-`."""
    with pytest.raises(kind, match=pattern) as caught:
        yield caught
    place = re.match(r"(.*?):(\d+): ", str(caught.value))
    assert place, f"the error has no place: {caught.value}"
    assert linecache.getline(place[1], int(place[2])).rstrip().endswith("# <-"), caught.value
