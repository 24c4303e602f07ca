"""hc_split_sinkhorn: two gates and a nearly doubly stochastic matrix from each token's mixes."""

import tilelang
import tilelang.language as T
import torch

from checking import compare, normal, run


@T.macro
def normalise(matrices, sums, dim, eps):
    T.reduce_sum(matrices, sums, dim=dim)
    T.vadd(sums, eps, sums)
    T.vdiv(matrices, sums, matrices)


@tilelang.jit(target="npuir", out_idx=[3, 4, 5])
def hc_split_sinkhorn(C=4, rounds=20, eps=1e-6, block=32):
    tokens, width = T.dynamic("tokens"), C * (C + 2)

    @T.prim_func
    def hc_split_sinkhorn(
        Mixes: T.Tensor((tokens, width), "float32"),
        Scale: T.Tensor((3,), "float32"),
        Base: T.Tensor((width,), "float32"),
        Pre: T.Tensor((tokens, C), "float32"),
        Post: T.Tensor((tokens, C), "float32"),
        Comb: T.Tensor((tokens, C, C), "float32"),
    ):
        with T.Kernel(T.ceildiv(tokens, block), is_npu=True) as (cid, _):
            z, base = T.alloc_shared((block, width), "float32"), T.alloc_shared((width,), "float32")
            gate = T.alloc_shared((block, C), "float32")
            comb = T.alloc_shared((block, C, C), "float32")
            by_row = T.alloc_shared((block, C, 1), "float32")
            by_column = T.alloc_shared((block, 1, C), "float32")
            top = cid * block

            T.copy(Mixes[top, 0], z)
            T.copy(Base, base)
            T.vmul(z[:, :C], Scale[0], z[:, :C])
            T.vmul(z[:, C : 2 * C], Scale[1], z[:, C : 2 * C])
            T.vmul(z[:, 2 * C :], Scale[2], z[:, 2 * C :])
            T.vadd(z, base, z)

            T.vsigmoid(z[:, :C], gate)
            T.vadd(gate, eps, gate)
            T.copy(gate, Pre[top, 0])
            T.vsigmoid(z[:, C : 2 * C], gate)
            T.vmul(gate, 2, gate)
            T.copy(gate, Post[top, 0])

            T.reshape(z[:, 2 * C :], comb)
            T.reduce_max(comb, by_row, dim=2)
            T.vsub(comb, by_row, comb)
            T.vexp(comb, comb)
            normalise(comb, by_row, 2, 0)
            T.vadd(comb, eps, comb)
            normalise(comb, by_column, 1, eps)
            for _round in T.serial(rounds - 1):
                normalise(comb, by_row, 2, eps)
                normalise(comb, by_column, 1, eps)
            T.copy(comb, Comb[top, 0, 0])

    return hc_split_sinkhorn


def reference(mixes, scale, base, C=4, rounds=20, eps=1e-6):
    z = mixes * torch.cat([scale[0].expand(C), scale[1].expand(C), scale[2].expand(C * C)]) + base
    comb = z[:, 2 * C :].view(-1, C, C).softmax(2) + eps
    for dim in [1] + [2, 1] * (rounds - 1):
        comb = comb / (comb.sum(dim, True) + eps)
    return z[:, :C].sigmoid() + eps, 2 * z[:, C : 2 * C].sigmoid(), comb


def check(tokens, block=32):
    inputs = normal(tokens, 24), normal(3), normal(24)
    results = hc_split_sinkhorn(block=block)(*inputs)
    expected = reference(*(x.double() for x in inputs))
    for name, result, wanted in zip(("pre", "post", "comb"), results, expected, strict=True):
        compare(f"{name} for {tokens} tokens", result, wanted, 2e-6)


SMALL = [(check, 11, 8)]
FULL = [(check, 2048), (check, 54)]

if __name__ == "__main__":
    run(SMALL, FULL)
