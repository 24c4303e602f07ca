"""An FP8 linear layer: quantise the activations, then multiply by block-scaled weights.

Activations become e4m3 codes with one UE8M0 scale, a power of two held as its biased exponent, for
each 128 columns of a row. Weights have one float32 scale for each block of 128 x 128.
"""

import argparse

import tilelang
import tilelang.language as T
import torch

GROUP = 128
E4M3_MAX = 448.0
AMAX_FLOOR = 1e-4


def round_up_to_ue8m0(x):
    """The biased exponent of the least power of two that is at least `x`."""
    return (T.reinterpret(x, T.int32) + (1 << 23) - 1) >> 23


def from_ue8m0(exponent):
    return T.reinterpret(T.int32(exponent) << 23, T.float32)


@tilelang.jit(out_idx=[1, 2])
def quantize(K, block_rows=4, block_groups=8, threads=128):
    assert K % GROUP == 0
    M = T.dynamic("m")
    width = block_groups * GROUP

    @T.prim_func
    def quantize(
        X: T.Tensor((M, K), T.bfloat16),
        Codes: T.Tensor((M, K), T.float8_e4m3fn),
        Scales: T.Tensor((M, K // GROUP), T.uint8),
    ):
        with T.Kernel(T.ceildiv(K, width), T.ceildiv(M, block_rows), threads=threads) as (bx, by):
            x = T.alloc_fragment((block_rows, block_groups, GROUP), T.float32)
            amax = T.alloc_fragment((block_rows, block_groups), T.float32)
            inverse = T.alloc_fragment((block_rows, block_groups), T.float32)

            for i, g, j in T.Parallel(block_rows, block_groups, GROUP):
                x[i, g, j] = X[by * block_rows + i, bx * width + g * GROUP + j]
            T.reduce_absmax(x, amax, dim=2)
            for i, g in T.Parallel(block_rows, block_groups):
                exponent = round_up_to_ue8m0(T.max(amax[i, g], AMAX_FLOOR) * (1 / E4M3_MAX))
                Scales[by * block_rows + i, bx * block_groups + g] = exponent
                inverse[i, g] = from_ue8m0(254 - exponent)
            for i, g, j in T.Parallel(block_rows, block_groups, GROUP):
                Codes[by * block_rows + i, bx * width + g * GROUP + j] = x[i, g, j] * inverse[i, g]

    return quantize


@tilelang.jit(out_idx=-1)
def scaled_matmul(N, K, block_m=128, block_n=256, threads=256, stages=4):
    assert K % GROUP == 0 and block_n in (GROUP, 2 * GROUP)
    M = T.dynamic("m")
    groups, wide = K // GROUP, block_n > GROUP

    @T.macro
    def accumulate(acc, partial, a, b, a_scale, b_scale):
        # Hopper's FP8 tensor cores sum in about 14 bits, so each group starts from zero.
        T.gemm(a, b, partial, transpose_B=True, policy=T.GemmWarpPolicy.FullRow, clear_accum=True)
        for i, j in T.Parallel(block_m, GROUP):
            acc[i, j] += partial[i, j] * (a_scale[i] * b_scale)

    @T.prim_func
    def scaled_matmul(
        A: T.Tensor((M, K), T.float8_e4m3fn),
        AScales: T.Tensor((M, groups), T.uint8),
        B: T.Tensor((N, K), T.float8_e4m3fn),
        BScales: T.Tensor((T.ceildiv(N, GROUP), groups), T.float32),
        C: T.Tensor((M, N), T.bfloat16),
    ):
        with T.Kernel(T.ceildiv(N, block_n), T.ceildiv(M, block_m), threads=threads) as (bx, by):
            a = T.alloc_shared((block_m, GROUP), T.float8_e4m3fn)
            b = T.alloc_shared((block_n, GROUP), T.float8_e4m3fn)
            a_scale = T.alloc_fragment((block_m,), T.float32)
            partial = T.alloc_fragment((block_m, GROUP), T.float32)
            left = T.alloc_fragment((block_m, GROUP), T.float32)
            T.clear(left)
            if wide:
                right = T.alloc_fragment((block_m, GROUP), T.float32)
                T.clear(right)

            b_block = bx * (block_n // GROUP)
            for k in T.Pipelined(groups, num_stages=stages):
                T.copy(A[by * block_m, k * GROUP], a)
                T.copy(B[bx * block_n, k * GROUP], b)
                for i in T.Parallel(block_m):
                    a_scale[i] = from_ue8m0(AScales[by * block_m + i, k])
                accumulate(left, partial, a, b[:GROUP, :], a_scale, BScales[b_block, k])
                if wide:
                    accumulate(right, partial, a, b[GROUP:, :], a_scale, BScales[b_block + 1, k])

            T.copy(left, C[by * block_m, bx * block_n])
            if wide:
                T.copy(right, C[by * block_m, bx * block_n + GROUP])

    return scaled_matmul


def reference_quantize(x):
    groups = x.float().unflatten(1, (-1, GROUP))
    amax = groups.abs().amax(-1).clamp(min=AMAX_FLOOR)
    fraction, exponent = torch.frexp(amax * (1 / E4M3_MAX))
    exponent -= (fraction == 0.5).int()
    codes = (groups * torch.exp2(-exponent.float())[..., None]).clamp(-E4M3_MAX, E4M3_MAX)
    return codes.flatten(1).to(torch.float8_e4m3fn), (exponent + 127).to(torch.uint8)


def reference_matmul(a, a_scales, b, b_scales):
    a = a.float() * torch.exp2(a_scales.float() - 127).repeat_interleave(GROUP, 1)
    b_scales = b_scales.repeat_interleave(GROUP, 0).repeat_interleave(GROUP, 1)
    return a @ (b.float() * b_scales[: len(b)]).T


def make_inputs(M, N, K, device="cuda"):
    """Activations, weights and weight scales. Magnitudes vary by group, so that scales matter."""
    magnitudes = torch.exp2(torch.randint(-4, 5, (M, K // GROUP), device=device))
    x = torch.randn(M, K, device=device) * magnitudes.repeat_interleave(GROUP, 1)
    w = torch.randn(N, K, device=device).to(torch.float8_e4m3fn)
    w_scales = torch.exp2(4 * torch.rand(tilelang.cdiv(N, GROUP), K // GROUP, device=device) - 2)
    return x.bfloat16(), w, w_scales


def worst_row_error(out, expected):
    return ((out.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item()


def main(M=200, N=512, K=1024):
    x, w, w_scales = make_inputs(M, N, K)
    quantizer, matmul = quantize(K), scaled_matmul(N, K)

    codes, scales = quantizer(x)
    expected_codes, expected_scales = reference_quantize(x)
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes.view(torch.uint8), expected_codes.view(torch.uint8))
    print(f"quantised {M} x {K} activations: every code and scale equals the reference")

    out = matmul(codes, scales, w, w_scales)
    error = worst_row_error(out, reference_matmul(codes, scales, w, w_scales))
    assert error < 2**-8, error  # The most that rounding to bfloat16 can move a value.
    print(f"multiplied by {N} x {K} FP8 weights: the worst row's relative error is {error:.1e}")

    if x.device.type == "cuda":
        ms = tilelang.profiler.do_bench(lambda: matmul(*quantizer(x), w, w_scales))
        print(f"both kernels take {ms * 1e3:.1f} us ({2 * M * N * K / ms / 1e9:.0f} TFLOP/s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, metavar="M N K")
    main(*parser.parse_args().sizes)
