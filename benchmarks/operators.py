"""Times the operator library on an H100, as ratios to peers in the same run. Above 1 is faster.

Some rows of every result are checked before it is timed.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch

from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, isolated_microseconds, rotate, rotation_microseconds

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "python"))
import attentions
import experts
import latents
import narrow
import references as ref
import residuals
import selections
from narrow import normal

V3_WEIGHTS = [(7168, 2048), (4096, 7168), (24576, 1536), (7168, 16384)]
V4_WEIGHTS = [(8192, 1536), (65536, 1536), (2048, 7168), (6144, 7168), (7168, 3072), (7168, 16384)]
WEIGHTS = list(dict.fromkeys(V3_WEIGHTS + V4_WEIGHTS))
SQUARES = [(4096, 4096, 4096), (8192, 8192, 8192)]

# DeepGEMM is in no registry. These are its microseconds (at commit 54e2261) and those of cuBLAS
# with block scales, from one run on an H100 SXM by this method. cuBLAS is timed again as a control.
DEEP_GEMM = {
    (1, 7168, 2048): (8.5, 9.9), (64, 7168, 2048): (8.8, 10.2), (128, 7168, 2048): (9.9, 10.4),
    (1024, 7168, 2048): (31.6, 32.9), (4096, 7168, 2048): (93.6, 103.2),
    (1, 4096, 7168): (15.6, 17.0), (64, 4096, 7168): (14.6, 23.5), (128, 4096, 7168): (15.1, 23.2),
    (1024, 4096, 7168): (44.3, 47.7), (4096, 4096, 7168): (166.3, 184.2),
    (1, 24576, 1536): (18.4, 19.0), (64, 24576, 1536): (18.7, 19.9),
    (128, 24576, 1536): (20.5, 21.6),
    (1024, 24576, 1536): (64.8, 72.3), (4096, 24576, 1536): (239.9, 266.2),
    (1, 7168, 16384): (47.3, 52.3), (64, 7168, 16384): (49.3, 53.6),
    (128, 7168, 16384): (50.0, 54.4),
    (1024, 7168, 16384): (202.3, 197.8), (4096, 7168, 16384): (655.2, 731.4),
    (4096, 4096, 4096): (100.0, 110.6), (8192, 8192, 8192): (753.1, 835.9),
}  # fmt: skip


def weight_of(n, k):
    scales = ref.powers_of_two(-(-n // 128), -(-k // 128), spread=3)
    return ops.prepare_weight((normal(n, k).to(ref.E4M3), scales))


def shapes(rows, weights=WEIGHTS):
    return [(m, n, k) for n, k in weights for m in rows]


def sample(count):
    return torch.cat([torch.tensor([0, count - 1]), torch.randint(count, (6,))])


def check_linear(result, codes, scales, weight):
    rows = sample(len(codes))
    a = ref.dequantize(ref.values_of(codes.view(torch.uint8)[rows].view(ref.E4M3)), scales[rows])
    ref.assert_product(result[rows], a, ref.dequantize(weight.codes, weight.scales), fp8=True)


def fp8_inputs(m, n, k):
    """Floats, then codes and scales in the layout that cuBLAS and DeepGEMM want, then a weight."""
    x = normal(-(-m // 4) * 4, k)
    codes, scales = ops.quantize(x, scale="pow2")
    return [x[:m], codes, scales.T.contiguous().T, weight_of(n, k)]


def block_scaled(x, codes, scales, weight):
    return torch._scaled_mm(codes, weight.codes.T, scales, weight.scales.T, out_dtype=x.dtype)


def with_quantiser(x, codes, scales, weight):
    return ops.linear(x, weight)


def gemm_alone(x, codes, scales, weight):
    return ops.linear((codes[: len(x)], scales[: len(x)]), weight)


def time_fp8(ours, sizes, **more):
    """Our time and the ratios, for each shape."""
    for shape in sizes:
        rotation = rotate(lambda shape=shape: fp8_inputs(*shape), **more)
        x, codes, scales, weight = rotation[0]
        check_linear(ours(*rotation[0]), codes[: len(x)], scales[: len(x)], weight)
        taken = rotation_microseconds(ours, rotation, keep_results=True)
        control = rotation_microseconds(block_scaled, rotation)
        ratios = {"cuBLAS": control / taken}
        if shape in DEEP_GEMM:
            theirs, their_control = DEEP_GEMM[shape]
            ratios["DeepGEMM"] = theirs * control / their_control / taken
            ratios["DeepGEMM unscaled"] = theirs / taken
        yield shape, taken, ratios


def decode():
    return time_fp8(with_quantiser, shapes((1, 8, 16, 32, 64, 96, 128)))


def decode_2gb():
    return time_fp8(with_quantiser, shapes((1, 64, 128), V3_WEIGHTS), rotated_bytes=2 << 30)


def isolated():
    for shape in shapes((1, 64, 128), V3_WEIGHTS):
        inputs = fp8_inputs(*shape)
        taken = isolated_microseconds(with_quantiser, inputs)
        yield shape, taken, {"cuBLAS": isolated_microseconds(block_scaled, inputs) / taken}


def middle():
    return time_fp8(
        gemm_alone, [*shapes((192, 256, 384, 512, 768)), *shapes((240, 264), [(2304, 7168)])]
    )


def prefill():
    longest = shapes((65536,), [(6144, 7168), (7168, 16384)])
    return time_fp8(gemm_alone, shapes((1024, 1536, 4096, 16384)) + SQUARES + longest)


def prefill_quantised():
    return time_fp8(with_quantiser, shapes((1024, 4096), V3_WEIGHTS))


def matmul():
    for m, n, k in shapes((1, 16, 64, 128, 384, 1024, 4096)) + SQUARES:
        rotation = rotate(lambda m=m, n=n, k=k: [normal(m, k), normal(n, k)])
        (a, b), rows = rotation[0], sample(m)
        ref.assert_product(ops.matmul(a, b, transpose_b=True)[rows], a[rows], b)
        taken = rotation_microseconds(lambda a, b: ops.matmul(a, b, transpose_b=True), rotation)
        yield (
            (m, n, k),
            taken,
            {"cuBLAS": rotation_microseconds(lambda a, b: a @ b.T, rotation) / taken},
        )


def other_matmuls():
    cases = [(torch.bfloat16, (m, 7168, 4096)) for m in (1, 128, 4096)]
    cases += [
        (torch.float16, SQUARES[0]),
        (torch.float32, (1, 4096, 4096)),
        (torch.float32, SQUARES[0]),
    ]
    for dtype, (m, n, k) in cases:
        rotation = rotate(lambda m=m, n=n, k=k, t=dtype: [normal(m, k).to(t), normal(k, n).to(t)])
        (a, b), rows = rotation[0], sample(m)
        ref.assert_product(ops.matmul(a, b)[rows], a[rows], b.T)
        taken = rotation_microseconds(ops.matmul, rotation)
        yield (
            (m, n, k, dtype),
            taken,
            {"cuBLAS": rotation_microseconds(torch.matmul, rotation) / taken},
        )


def rows():
    """The tests check these kernels. Here, a few rows must come out as they do alone."""
    w = normal(7168)
    calls = {
        "quantize e4m3": ops.quantize,
        "quantize e4m3 fp32": lambda x: ops.quantize(x, scale="fp32"),
        "quantize e2m1": lambda x: ops.quantize(x, "e2m1"),
        "quantize int8": lambda x: ops.quantize(x, "int8"),
        "quantize_in_place": lambda x: [ops.quantize_in_place(x)],
        "rms_norm_quantize": lambda x: ops.rms_norm_quantize(x, w),
        "swiglu_quantize": ops.swiglu_quantize,
        "rms_norm": lambda x: [ops.rms_norm(x, w)],
        "layer_norm": lambda x: [ops.layer_norm(x, w, w)],
        "rms_norm_backward": lambda dy, x: ops.rms_norm_backward(dy, x, w),
        "layer_norm_backward": lambda dy, x: ops.layer_norm_backward(dy, x, w),
    }
    for name, call in calls.items():
        shape, count = (
            (16384, 7168 * (1 + name.startswith("swiglu"))),
            1 + name.endswith("backward"),
        )
        rotation = rotate(lambda shape=shape, count=count: [normal(*shape) for _ in range(count)])
        alone, results = call(*[x[-3:].clone() for x in rotation[0]]), call(*rotation[0])
        assert torch.equal(results[0][-3:].view(torch.uint8), alone[0].view(torch.uint8))
        moved = sum(tensor.nbytes for tensor in [*rotation[0], *results])
        taken = rotation_microseconds(call, rotation, keep_results=True)
        yield (name,), taken, {"the memory limit": moved / taken / H100_BYTES_PER_MICROSECOND}


def precompile():
    """It must come first, while nothing has been compiled."""
    weights = [weight_of(n, k) for n, k in V4_WEIGHTS]
    before = os.environ.copy()
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        start = time.perf_counter()
        remarks = ops.precompile(weights)
        print(
            f"  {time.perf_counter() - start:.2f} s on {os.cpu_count()} cores", *remarks, sep="\n  "
        )
    os.environ.clear()
    os.environ.update(before)
    return []


SUITES = [
    precompile, decode, decode_2gb, isolated, middle, prefill, prefill_quantised, matmul,
    other_matmuls, rows, *narrow.SUITES, *experts.SUITES, *attentions.SUITES, *latents.SUITES,
    *selections.SUITES, *residuals.SUITES,
]  # fmt: skip


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(suite.__name__ for suite in SUITES))
    parser.add_argument("--brief", action="store_true", help="print only the means")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    for suite in (each for each in SUITES if not options.suites or each.__name__ in options.suites):
        print(suite.__name__)
        by_peer = {}
        for case, taken, ratios in suite():
            label = "x".join(map(str, case))
            for peer, ratio in ratios.items():
                by_peer.setdefault(peer, {})[label] = ratio
            if not options.brief:
                print(
                    f"  {label:22}{taken:8.1f} us",
                    *[f"{r:.3f} of {p}" for p, r in ratios.items()],
                    sep="  ",
                )
            torch.cuda.empty_cache()
        for peer, ratios in by_peer.items():
            mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
            least = f"least {ratios[worst]:.3f}, at {worst}"
            print(f"  mean of {len(ratios)}: {mean:.3f} of {peer}; {least}")


if __name__ == "__main__":
    main()
