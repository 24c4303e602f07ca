"""How the time and memory of our own passes grow, from a usual size of program to ten times it."""

import argparse
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import tilewright
import tilewright.language as T

HERE = Path(__file__).resolve().parent


@T.macro
def statements(X, Y, count):
    """Loads, branches and stores of each thread."""
    t, total = T.get_thread_binding(), T.alloc_var("float32")
    for k in list(range(count // 4)):
        at = T.int32(X[k, t])
        if at > k:
            total += X[at, t]
        Y[k, t] = total


@T.macro
def exchanges(X, Y, count):
    """Stores to shared memory by each thread, and loads by its neighbour."""
    t, cells = T.get_thread_binding(), T.alloc_shared((count, 128), "float16")
    for k in list(range(count)):
        cells[k, t] = X[k, t]
    for k in list(range(count)):
        Y[k, t] = cells[k, (t + k) % 128]


@T.macro
def loops(X, Y, count):
    """Parallel loops and reductions over one fragment."""
    tile, sums = T.alloc_fragment((32, 64), "float32"), T.alloc_fragment(32, "float32")
    T.copy(X[0, 0], tile)
    for _ in [0] * (count // 2):
        T.reduce_sum(tile, sums)
        for i, j in T.Parallel(32, 64):
            tile[i, j] -= sums[i]
    T.copy(tile, Y[0, 0])


@T.macro
def nest(X, Y, cells, depth):
    T.copy(X[depth, 0], cells)
    for i in T.Parallel(128):
        Y[depth, i] = cells[127 - i]
    if depth > 0:
        for k in T.serial(T.int32(X[depth, 0])):
            if X[k, depth] > 0:
                nest(X, Y, cells, depth - 2)


@T.macro
def nesting(X, Y, depth):
    """Loops and branches, with an exchange in each loop."""
    nest(X, Y, T.alloc_shared(128, "float16"), depth)


@T.macro
def unrolled(X, Y, trips):
    t, held = T.get_thread_binding(), T.alloc_local(trips, "float32")
    for k in T.unroll(trips):
        held[k] = X[t, k]
    for k in T.unroll(trips):
        Y[t, k] = held[trips - 1 - k]


@T.macro
def tile(X, Y, elements):
    """A gemm, a reduction and a transposed use of one accumulator."""
    rows = elements // 64
    a, b = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((64, 64), "float16")
    acc, sums = T.alloc_fragment((rows, 64), "float32"), T.alloc_fragment(rows, "float32")
    T.copy(X[0, 0], a)
    T.copy(X[0, 64], b)
    T.gemm(a, b, acc, clear_accum=True)
    T.reduce_sum(acc, sums)
    for i, j in T.Parallel(rows, 64):
        Y[i, j] = acc[i, j] - sums[i]


@T.macro
def buffers(X, Y, count):
    """A tile passes through shared tiles and fragments in turn."""
    tiles = [(T.alloc_shared, T.alloc_fragment)[k % 2]((8, 64), "float16") for k in range(count)]
    for source, destination in zip([X[0, 0], *tiles], [*tiles, Y[0, 0]], strict=True):
        T.copy(source, destination)


@T.macro
def gemms(X, Y, count):
    """Pipelined gemms, one after another."""
    a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
    acc = T.alloc_fragment((64, 64), "float32")
    for row in list(range(count)):
        T.clear(acc)
        for k in T.Pipelined(8, num_stages=2):
            T.copy(X[row * 64, k * 32], a)
            T.copy(X[0, k * 32], b)
            T.gemm(a, b, acc, transpose_B=True)
        T.copy(acc, Y[row * 64, 0])


CASES = {
    "statements": (statements, 200),
    "exchanges": (exchanges, 32),
    "loops": (loops, 20),
    "nesting": (nesting, 6),
    "unrolled": (unrolled, 128),
    "tile": (tile, 4096),
    "buffers": (buffers, 12),
    "gemms": (gemms, 3),
}


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def build(body, size, target):
    Matrix = T.Tensor((16384, 4096), "float16")

    @T.prim_func
    def kernel(X: Matrix, Y: Matrix):
        with T.Kernel(1, threads=128):
            body(X, Y, size)

    return tilewright.compile(kernel, target=target).report


def measure(name, size, target):
    """Processor time for capture and all that follows it, and by how much the peak memory grew."""
    body, _ = CASES[name]
    build(body, 64 if body is tile else 2, target)
    before, times = peak_mib(), []
    while len(times) < 3 and sum(times) < 1000:
        start = time.process_time()
        build(body, size, target)
        times.append((time.process_time() - start) * 1e3)
    return min(times), peak_mib() - before


def in_new_process(*arguments):
    code = f"import scaling; print(list(scaling.measure{arguments}))"
    paths = [str(HERE), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    return json.loads(subprocess.check_output([sys.executable, "-c", code], env=environment))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--factor", type=int, default=10, help="of the larger size to the usual")
    parser.add_argument("--architecture", default="sm_90a")
    args = parser.parse_args()
    print("| Case | Sizes | Time (ms) | Ratio | Memory (MiB) |\n|---|---|---|---|---|")
    for name in args.cases or CASES:
        sizes = CASES[name][1], CASES[name][1] * args.factor
        usual, large = (in_new_process(name, size, f"sim:{args.architecture}") for size in sizes)
        print(
            f"| {name} | {sizes[0]}, {sizes[1]} | {usual[0]:.0f}, {large[0]:.0f} "
            f"| {large[0] / usual[0]:.1f} | {usual[1]:.1f}, {large[1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
