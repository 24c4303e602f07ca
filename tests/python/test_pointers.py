"""Tensors that a kernel finds by their addresses."""

import pytest
import torch

import tilewright
import tilewright.language as T
from harness import assert_equal, fails, run, small


def addresses(tensors):
    return torch.tensor([tensor.data_ptr() for tensor in tensors])


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.int64])
def test_a_table_of_addresses(target, dtype):
    xs = [small(5, 48, dtype=dtype) for _ in range(3)]
    ys = [torch.zeros_like(x) for x in xs]

    @run(addresses(xs), addresses(ys), threads=64)
    def _(Xs, Ys):
        tile = T.alloc_shared((8, 64), dtype)
        for n in T.Pipelined(3, num_stages=2):
            x, y = T.make_tensor(Xs[n], (5, 48), dtype), T.make_tensor(Ys[2 - n], (5, 48), dtype)
            T.copy(x[0, 0], tile)
            T.copy(tile, y[0, 0])

    assert_equal(torch.stack(ys), torch.stack(xs[::-1]))


@pytest.mark.parametrize("given", [lambda t: t, torch.Tensor.data_ptr], ids=["tensor", "number"])
def test_a_pointer_parameter(target, given):
    @T.prim_func
    def product(p: T.ptr, rows: T.int32, Y: T.Tensor((64, 64))):
        X = T.make_tensor(p, (rows, 32), "float16", strides=(40, 1))
        with T.Kernel(1):
            tile, acc = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(X[0, 0], tile)
            T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, Y)

    x, y = small(64, 40, dtype=torch.float16), torch.empty(64, 64)
    tilewright.compile(product)(given(x), 50, y)
    x[50:] = 0
    assert_equal(y, x[:, :32].double() @ x[:, :32].double().T)


def test_a_view_of_a_tensor_at_an_address(target):
    x = small(64)

    @run(addresses([x]), torch.zeros(128, dtype=torch.int16), threads=32)
    def result(Xs, Y):
        T.copy(T.view(T.make_tensor(Xs[0], 64), 128, "int16"), Y)

    assert_equal(result, x.view(torch.int16))


def test_a_stray_pointer_is_reported(sim):
    with fails("where there is no memory", tilewright.CheckError):

        @run(torch.tensor([4096]), torch.zeros(4))
        def _(Xs, Y):
            T.copy(T.make_tensor(Xs[0], 4), Y)  # <-


def test_the_shape_must_be_known_before_the_launch(sim):
    with fails("must be known before the launch"):

        @run(torch.tensor([0, 4]))
        def _(Xs):
            T.make_tensor(Xs[0], Xs[1])  # <-


def test_a_padding_value_replaces_zero(target):
    x = small(5)

    @run(x, torch.zeros(8), threads=32)
    def result(X, Y):
        T.annotate_safe_value({X: -7})
        T.copy(X[0:8], Y)

    assert result.tolist() == [*x.tolist(), -7, -7, -7]
