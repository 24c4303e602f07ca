"""A @ B.T in bfloat16, scheduled by hand: a producer, two consumers and a ring between them."""

import torch

import tilewright
import tilewright.language as T


@tilewright.jit(out_idx=-1)
def matmul(M, N, K, blocks=132, cluster=1, stages=4, band=16, block_n=256):
    """The blocks of a cluster take tiles below each other, and share the loads of B."""
    block_m, block_k = 128, 64
    rows, columns = T.ceildiv(M, block_m * cluster), T.ceildiv(N, block_n)
    steps, height = T.ceildiv(K, block_k), max(band // cluster, 1)
    # The fewest clusters that need no more rounds, so that all of them end together.
    clusters = T.ceildiv(rows * columns, T.ceildiv(rows * columns, blocks // cluster))

    @T.macro
    def corner(block, round):
        """Tiles are visited in bands of rows, which keeps their inputs in the L2 cache."""
        tile = round * clusters + block // cluster
        top, within = tile // (height * columns) * height, tile % (height * columns)
        tall = T.max(T.min(rows - top, height), 1) if rows % height else height
        row = (top + within % tall) * cluster + block % cluster
        return row * block_m, within // tall * block_n

    @T.prim_func
    def matmul(
        A: T.Tensor((M, K), T.bfloat16),
        B: T.Tensor((N, K), T.bfloat16),
        C: T.Tensor((M, N), T.bfloat16),
    ):
        with T.Kernel(clusters * cluster, threads=384, cluster_dims=cluster) as block:
            a = T.alloc_shared((stages, block_m, block_k), T.bfloat16)
            b = T.alloc_shared((stages, block_n, block_k), T.bfloat16)
            ring = T.alloc_ring(stages, writers=32, readers=256 * cluster)
            rounds = T.ceildiv(rows * columns - block // cluster, clusters)
            T.pdl_trigger()
            T.pdl_sync()

            @T.macro
            def release(turn):
                for rank in T.unroll(cluster):
                    ring.release(turn, rank if cluster > 1 else None)

            with T.ws(2):
                T.dec_max_nreg(40)
                if T.get_warp_idx() == 8:
                    for round, step in T.grid(rounds, steps):
                        (m, n), k, turn = corner(block, round), step * block_k, round * steps + step
                        slot, full = ring.acquire(turn), ring.barrier(turn)
                        T.tma_copy(A[m, k], a[slot, :, :], barrier=full)
                        T.tma_copy(
                            B[n, k], b[slot, :, :], barrier=full, cluster_mask=2**cluster - 1
                        )
                        ring.commit(turn)

            with T.ws(0, 1):
                T.inc_max_nreg(232)
                acc = T.alloc_fragment((block_m, block_n), T.float32)
                for round in T.serial(rounds):
                    for step in T.serial(steps):
                        turn = round * steps + step
                        slot = ring.wait(turn)
                        T.wgmma_gemm(
                            a[slot, :, :], b[slot, :, :], acc, False, True, clear_accum=step == 0
                        )
                        T.wait_wgmma(0)
                        release(turn)
                    m, n = corner(block, round)
                    T.tma_copy(acc, C[m, n])
            if cluster > 1:
                T.cluster_sync()  # The other blocks may still be releasing slots here.

    return matmul


def main(M=384, N=512, K=320, **tiles):
    a = torch.randn(M, K, dtype=torch.bfloat16, device="cuda")
    b = torch.randn(N, K, dtype=torch.bfloat16, device="cuda")
    c = matmul(M, N, K, **tiles)(a, b)
    torch.testing.assert_close(c, (a.float() @ b.float().T).bfloat16(), rtol=1e-2, atol=1e-2)
    print(f"A @ B.T at {M} x {N} x {K} matches the reference")


if __name__ == "__main__":
    main()
