"""The host code of a program for an NPU."""

import importlib.util
import warnings

import tilelang
import tilelang.language as T
import torch

assert importlib.util.find_spec("torch_npu") is None
half, full = torch.ones(2, 2, dtype=torch.float16), torch.ones(2, 2)
try:
    half @ full
except RuntimeError:
    print("refused")

T.float16 = "float16"
assert callable(T.float16)
x = torch.arange(6.0, device="npu:0").view(2, 3)

import torch_npu.npu

torch_npu.npu.set_device(0)
assert (half.npu() @ full.npu()).dtype == torch.float16
assert torch.einsum("ij,jk->ik", full.npu(), half.npu()).dtype == torch.float32
assert torch.einsum("ij,jk->ik", [half.npu(), full.npu()]).dtype == torch.float16
assert torch.matmul(half.npu(), other=full.npu()).is_npu
assert torch.device(type="npu", index=0) == x.device
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert x[1, torch.tensor([0, 3]).npu()].tolist() == [3, 5]
    assert x[None, ..., torch.tensor([7]).npu()].tolist() == [[[2], [5]]]
assert len(caught) == 1 and caught[0].filename == __file__


@tilelang.jit(target="npuir", out_idx=[1])
def make_double():
    @T.prim_func
    def double(X: T.Tensor(6, "float32"), Y: T.Tensor(6, "float32")):
        with T.Kernel(1):
            T.vadd(X, X, Y)

    return double


assert torch.equal(make_double()(x), 2 * x.flatten())
torch.npu.synchronize()
print("done")
