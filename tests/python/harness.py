"""Short ways to run a few lines as a kernel, and to expect an error."""

import contextlib
import linecache
import re

import pytest
import torch

import tilewright
import tilewright.language as T


def run(*tensors, threads=1, blocks=1, pass_configs=None):
    """Runs the decorated function as the body of a launch, on `tensors`, at once.

    The function's name then stands for the last tensor.
    """
    padded = [*tensors, *[None] * (4 - len(tensors))]
    types = [T.Tensor(1) if t is None else T.Tensor(tuple(t.shape), t.dtype) for t in padded]

    def decorate(body):
        inlined = T.macro(body)

        @T.prim_func
        def kernel(A: types[0], B: types[1], C: types[2], D: types[3]):
            with T.Kernel(blocks, threads=threads):
                inlined(*[A, B, C, D][: len(tensors)])

        tilewright.compile(kernel, pass_configs=pass_configs)(*padded)
        return tensors[-1]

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


@contextlib.contextmanager
def fails(pattern, kind=tilewright.CompileError):
    """Expects an error that matches `pattern`, at a line that ends with the comment `# <-`."""
    with pytest.raises(kind, match=pattern) as caught:
        yield caught
    place = re.match(r"(.*?):(\d+): ", str(caught.value))
    assert place, f"the error has no place: {caught.value}"
    assert linecache.getline(place[1], int(place[2])).rstrip().endswith("# <-"), caught.value
