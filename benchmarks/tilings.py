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


def candidates(m, n):
    """Rows, columns, split and residents."""
    swapped = [rows for rows in (8, 16, 32, 48) if m <= rows < 2 * max(m, 8)]
    tiles = [(rows, columns) for rows in swapped for columns in (64, 128)]
    tiles += [(64, columns) for columns in (32, 48, 64, 96, 112, 128, 192) if m >= 32]
    tiles += [(128, columns) for columns in (32, 48, 64, 96, 128, 160, 192, 224, 256) if m > 64]
    for (rows, columns), split, residents in itertools.product(tiles, (1, 2, 3, 4, 8), (1, 2, 3)):
        blocks = -(-m // rows) * -(-n // columns) * split
        is_wasteful = blocks > PROCESSORS * (2 if m <= 128 else 1) and split > 1
        is_tiny = blocks > 3 * PROCESSORS and rows * columns < min(m, 128) * (
            64 if m <= 256 else 128
        )
        is_idle = blocks < 48 and split < 4
        is_wasteful |= split > 1 and (columns not in (64, 128, 192) or residents > 2)
        if not (is_wasteful or is_tiny or is_idle) and residents <= (
            3 if m <= 32 else 2 if m <= 256 else 1
        ):
            yield rows, columns, split, residents


@contextlib.contextmanager
def forced(tiling, lead=-1):
    _core.force_schedule(tiling and (*tiling, -1, lead, -1))
    try:
        yield
    finally:
        _core.force_schedule(None)


def multiply(kind, x, codes, scales, weight):
    if kind == "bf16":
        return ops.matmul(x, weight, True)
    return ops.linear(x if len(x) <= 128 else (codes, scales), weight)


def activations(m, k):
    codes, scales = ops.quantize(x := normal(m, k), scale="pow2")
    return x, codes, scales.T.contiguous().T


def compile_all(kinds, rows, weights):
    inputs = activations(256, 1024)
    weight = {"bf16": normal(256, 1024), "fp8": weight_of(256, 1024)}

    def compile_one(job):
        kind, tiling, m = job
        with forced(tiling), contextlib.suppress(ArgumentError):
            multiply(kind, *[each[:m] for each in inputs], weight[kind])

    jobs = {
        (kind, tiling, m if m <= 8 else 256)
        for kind, m, (n, _) in itertools.product(kinds, rows, weights)
        for tiling in candidates(m, n)
    }
    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, jobs))
    print(f"compiled {len(jobs)} tilings")


def measure(kind, m, n, k, weights):
    """The time of the model's choice, under `None`, and of each tiling with its lead."""
    rotation = [
        (kind, *activations(m, k), weight) for weight in weights[: 2 + int(3e11 / (m * n * k))]
    ]
    expected, times = multiply(*rotation[0]).float(), {}

    def time(tiling, lead):
        with forced(tiling, lead), contextlib.suppress(ArgumentError):
            error = (multiply(*rotation[0]) - expected).abs().max()
            assert error <= expected.abs().max() / 64, f"{tiling} is wrong at {m} x {n} x {k}"
            times[tiling and (*tiling, lead)] = rotation_microseconds(
                multiply, rotation, keep_results=True, rest=0, replays=5
            )

    for tiling in [*candidates(m, n), None]:
        time(tiling, -1)
    for *tiling, _ in sorted(filter(None, times), key=times.get)[: 3 * (m <= 128)]:
        for lead in (0, 10):
            time(tiling, lead)
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=["fp8", "bf16"])
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS)
    parser.add_argument("--record", type=argparse.FileType("w"), help="a file of JSON lines")
    options = parser.parse_args()
    torch.set_default_device("cuda")
    compile_all(options.kinds, options.rows, WEIGHTS + MORE_WEIGHTS)

    for kind in options.kinds:
        shares = {}
        for n, k in WEIGHTS + MORE_WEIGHTS:
            make = normal if kind == "bf16" else weight_of
            weights = [each for (each,) in rotate(lambda n=n, k=k, make=make: [make(n, k)])]
            for m in options.rows:
                times = measure(kind, m, n, k, weights)
                shares[m, n, k] = min(times.values()) / times[None]
                if options.record:
                    print(
                        json.dumps([kind, m, n, k, list(times.items())]),
                        file=options.record,
                        flush=True,
                    )
                torch.cuda.empty_cache()
        mean, worst = statistics.geometric_mean(shares.values()), min(shares, key=shares.get)
        print(
            f"{kind}: {mean:.3f} of the best tiling's speed; least {shares[worst]:.3f}, at {worst}"
        )


if __name__ == "__main__":
    main()
