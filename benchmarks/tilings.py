"""Times the tilings of Hopper's product kernel, to show how near the best its model's choice is.

With `--record`, all the times go to a file, to which the model's constants can be fitted.
"""

import argparse
import contextlib
import itertools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor

import torch

from operators import WEIGHTS, normal, weight_of
from tilewright import ArgumentError, _core, ops
from timing import rotate, rotation_microseconds

MORE_WEIGHTS = [(576, 7168), (2112, 7168), (32768, 512), (1024, 4096), (4096, 4096)]
MORE_WEIGHTS += [(768, 7168), (1152, 7168), (1536, 7168), (1536, 3072), (3072, 6144), (256, 4096)]
ROWS = [1, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048, 4096]
PROCESSORS = 132
WIDENED = ["int4", "mxfp4", "nvfp4", "ternary"]


def tiles_for(kind, m):
    swapped = [rows for rows in (8, 16, 32, 48) if m <= rows < 2 * max(m, 8)]
    if kind in WIDENED:
        swapped += [rows for rows in (64, 96, 128, 160, 192, 256) if m >= 32 and rows < m + 64]
        return list(itertools.product(swapped, (64, 128)))
    tiles = list(itertools.product(swapped, (64, 128)))
    tiles += [(64, columns) for columns in (32, 48, 64, 80, 96, 112, 128, 192) if m >= 32]
    tiles += [(128, columns) for columns in range(48, 257, 16) if m > 64]
    return tiles + [(192, columns) for columns in range(64, 225, 16) if m > 128]


def candidates(kind, m, n):
    """Rows, columns, split, residents, and a cluster's height and width."""
    tiles = tiles_for(kind, m)
    for (rows, columns), split, residents in itertools.product(tiles, (1, 2, 3, 4, 8), (1, 2, 3)):
        blocks = -(-m // rows) * -(-n // columns) * split
        is_wasteful = blocks > PROCESSORS * (2 if m <= 128 else 1) and split > 1
        is_tiny = blocks > 3 * PROCESSORS and rows * columns < min(m, 128) * (
            64 if m <= 256 else 128
        )
        is_idle = blocks < 48 and split < 4
        is_wasteful |= split > 1 and (columns not in (64, 128, 192) or residents > 2)
        if not (is_wasteful or is_tiny or is_idle) and residents <= (
            3 if m <= 32 and kind not in WIDENED else 2 if m <= 256 else 1
        ):
            clusters = [(1, 1)]
            can_share = split == residents == 1 and kind not in WIDENED
            if can_share and m > 128 and 64 < blocks <= 2 * PROCESSORS:
                clusters += [(2, 1), (1, 2)] + [(2, 2)] * (blocks <= 120)
            yield from ((rows, columns, split, residents, *cluster) for cluster in clusters)


@contextlib.contextmanager
def forced(tiling, lead=-1):
    _core.force_schedule(tiling and (*tiling, -1, lead, -1))
    try:
        yield
    finally:
        _core.force_schedule(None)


def make_weight(kind, n, k):
    if kind in WIDENED:
        return ops.prepare_weight(normal(n, k), kind)
    return normal(n, k) if kind == "bf16" else weight_of(n, k)


def multiply(kind, x, codes, scales, weight):
    if kind == "bf16":
        return ops.matmul(x, weight, transpose_b=True)
    return ops.linear(x if len(x) <= 128 or kind in WIDENED else (codes, scales), weight)


def activations(m, k):
    codes, scales = ops.quantize(x := normal(m, k), scale="pow2")
    return x, codes, scales.T.contiguous().T


def compile_all(kinds, rows, weights):
    inputs = activations(256, 4096)
    weight = {kind: make_weight(kind, 256, 4096) for kind in kinds}

    def compile_one(job):
        kind, tiling, m = job
        with forced(tiling), contextlib.suppress(ArgumentError):
            multiply(kind, *[each[:m] for each in inputs], weight[kind])

    jobs = {
        (kind, tiling, m if m <= 8 else 256)
        for kind, m, (n, _) in itertools.product(kinds, rows, weights)
        for tiling in candidates(kind, m, n)
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, jobs))
    print(f"compiled {len(jobs)} tilings")


def rotated(weights, m, n, k):
    return weights[: 2 + int(3e11 / (m * n * k))]


def measure(kind, m, n, k, weights):
    """The time of the model's choice, under `None`, and of each tiling with its lead."""
    rotation = [(kind, *activations(m, k), weight) for weight in rotated(weights, m, n, k)]
    expected, times = multiply(*rotation[0]).float(), {}

    def time(tiling, lead):
        with forced(tiling, lead), contextlib.suppress(ArgumentError):
            error = (multiply(*rotation[0]) - expected).abs().max()
            assert error <= expected.abs().max() / 64, f"{tiling} is wrong at {m} x {n} x {k}"
            times[tiling and (*tiling, lead)] = rotation_microseconds(
                multiply, rotation, keep_results=True, rest=0, replays=5
            )

    for tiling in [*candidates(kind, m, n), None]:
        time(tiling, -1)
    for *tiling, _ in sorted(filter(None, times), key=times.get)[: 3 * (m <= 128)]:
        for lead in (0, 10):
            time(tiling, lead)
    return times


def cublas_microseconds(m, n, k, weights):
    rotation = [(normal(m, k), weight.T) for weight in rotated(weights, m, n, k)]
    return rotation_microseconds(torch.matmul, rotation, keep_results=True, rest=0, replays=5)


def summarise(kind, peer, shares):
    mean, worst = statistics.geometric_mean(shares.values()), min(shares, key=shares.get)
    slow = sum(share < 0.85 for share in shares.values())
    print(f"{kind}: {mean:.3f} of {peer}; {slow} of {len(shares)} shapes under 0.85;", end=" ")
    print(f"least {shares[worst]:.3f}, at {worst}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kinds", nargs="+", default=["fp8", "bf16"], choices=["fp8", "bf16", *WIDENED]
    )
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--record", type=argparse.FileType("w"), help="a file of JSON lines")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    compile_all(options.kinds, options.rows, WEIGHTS + MORE_WEIGHTS)

    for kind in options.kinds:
        shares, of_cublas = {}, {}
        for n, k in WEIGHTS + MORE_WEIGHTS:
            rotation = rotate(lambda kind=kind, n=n, k=k: [make_weight(kind, n, k)])
            weights = [each for (each,) in rotation]
            for m in options.rows:
                times = measure(kind, m, n, k, weights)
                shares[m, n, k] = min(times.values()) / times[None]
                if kind == "bf16":
                    of_cublas[m, n, k] = cublas_microseconds(m, n, k, weights) / times[None]
                if options.record:
                    print(
                        json.dumps([kind, m, n, k, list(times.items())]),
                        file=options.record,
                        flush=True,
                    )
                torch.cuda.empty_cache()
        summarise(kind, "the best tiling's speed", shares)
        if of_cublas:
            summarise(kind, "cuBLAS's", of_cublas)


if __name__ == "__main__":
    main()
