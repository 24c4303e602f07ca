"""Target `cpu` beside oneDNN, torch and a plain copy, each timed in turns with us in one run.

`--onednn` names oneDNN's library. It and torch are held to the instruction set of our variant.
"""

from __future__ import annotations

import argparse
import copy
import ctypes
import functools
import os
import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from onednn import OneDnn

EXAMPLES = Path(__file__).parents[1] / "examples"
ONEDNN_NAMES = {"avx2": "AVX2", "avx512": "AVX512_CORE", "avx512_vnni": "AVX512_CORE_VNNI"}
ONEDNN_NAMES["avx512_bf16"] = "AVX512_CORE_BF16"
SHAPES = [(1024,) * 3, (2048,) * 3, (1000, 1100, 900), (1537, 777, 1201), (333, 2001, 1500)]
OUT_OF_CACHE = 16384, 7168
OUT_OF_CACHE_BYTES = 512 << 20
WEIGHT = 14336, 4096
LIBC = ctypes.CDLL(None)
# For each line of input, multiplies by every copy of the weight, and prints the result.
IN_NODE = """
import fs from "node:fs";
import readline from "node:readline";
import load from "./linear.mjs";
const linear = await load();
const keep = (name) => linear.keep(fs.readFileSync(name));
const weights = Array.from({ length: +process.argv[2] }, () => [keep("codes"), keep("scales")]);
const x = keep("x"), result = Buffer.alloc(linear.tensorBytes("result", { m: 1 }));
for await (const _ of readline.createInterface(process.stdin)) {
  for (const [weight, weight_scales] of weights)
    linear.run({ x, weight, weight_scales, result, m: 1 });
  console.log(result.toString("hex"));
}
"""


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def read_through(ones: Any) -> None:
    """Reads a tensor of bytes, none of which is zero, by `memchr`."""
    LIBC.memchr(ctypes.c_void_p(ones.data_ptr()), 0, ctypes.c_size_t(len(ones)))


def compare(name: str, unit: str, ours: tuple[Any, ...], peer: tuple[Any, ...]) -> None:
    """Each side is an amount of work, and the call that does it. The peer may have several ways.

    A shared machine's speed drifts, so the ratio is the median of those between neighbouring calls.
    """
    for run in (ours[1], *peer[1:]):
        run()
    best = min(peer[1:], key=lambda way: min(seconds(way) for _ in range(3)))
    rates: list[tuple[float, float]] = []
    end = time.perf_counter() + 1
    while len(rates) < 9 or time.perf_counter() < end:
        rates.append((ours[0] / seconds(ours[1]) / 1e9, peer[0] / seconds(best) / 1e9))
    own, other = map(median, zip(*rates, strict=True))
    ratio = median(a / b for a, b in rates)
    print(f"{name:52} {own:7.1f} against {other:7.1f} {unit:8} {ratio:.3f}", flush=True)


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def classic_gemm(m: int, n: int, k: int, tile: tuple[int, int, int] = (128, 128, 32)) -> Any:
    """The GEMM that every introduction to TileLang starts with."""
    import tilewright.language as T

    rows, columns, depth = tile

    @T.prim_func
    def gemm(
        A: T.Tensor((m, k), T.float16),
        B: T.Tensor((k, n), T.float16),
        C: T.Tensor((m, n), T.float16),
    ) -> None:
        with T.Kernel(T.ceildiv(n, columns), T.ceildiv(m, rows), threads=128) as (bx, by):
            a = T.alloc_shared((rows, depth), T.float16)
            b = T.alloc_shared((depth, columns), T.float16)
            c = T.alloc_fragment((rows, columns), T.float32)
            T.clear(c)
            for step in T.Pipelined(T.ceildiv(k, depth), num_stages=3):
                T.copy(A[by * rows, step * depth], a)
                T.copy(B[step * depth, bx * columns], b)
                T.gemm(a, b, c)
            T.copy(c, C[by * rows, bx * columns])

    return gemm


def time_matmul(arguments: argparse.Namespace) -> None:
    import torch

    from tilewright import ops

    onednn = OneDnn(arguments.onednn)

    def one(m: int, n: int, k: int, transposed: bool) -> None:
        a, b = torch.randn(m, k), torch.randn((n, k) if transposed else (k, n))
        c, work = torch.empty(m, n), 2 * m * n * k
        ours = work, lambda: ops.matmul(a, b, transpose_b=transposed)
        name = f"fp32 matmul {m} x {n} x {k}{', B transposed' * transposed}, oneDNN"
        compare(name, "GFLOP/s", ours, (work, *onednn.ways(a, b.T if transposed else b, c)))
        torch.testing.assert_close(ours[1](), c, rtol=1e-3, atol=1e-3)

    for shape in SHAPES:
        for transposed in (False, True):
            one(*shape, transposed)


def time_gemm(arguments: argparse.Namespace) -> None:
    import torch

    import tilewright

    onednn = OneDnn(arguments.onednn)

    def one(n: int) -> None:
        a, b, c = torch.randn(3, n, n)
        peer = 2 * n**3, *onednn.ways(a, b, c)
        kernel = tilewright.compile(classic_gemm(n, n, n))
        halves = a.half(), b.half(), c.half()
        name = f"fp16 GEMM {n}^3 in tiles of 128 x 128 x 32, oneDNN"
        compare(name, "GFLOP/s", (peer[0], lambda: kernel(*halves)), peer)
        torch.testing.assert_close(halves[2].float(), c, rtol=1e-2, atol=0.2)

        fused = example("gemm")["linear_relu"](n, n, n)
        inputs = a.bfloat16(), b.bfloat16(), torch.zeros(n)
        name = f"examples/gemm.py (bf16) {n}^3, oneDNN"
        compare(name, "GFLOP/s", (peer[0], lambda: fused(*inputs)), peer)

    for n in (1024, 2048):
        one(n)


def time_attention(_: argparse.Namespace) -> None:
    import torch

    from tilewright import ops

    heads, length, dim = 8, 1024, 64
    q, k, v = torch.randn(3, 1, length, heads, dim).bfloat16()
    by_head = [t.float().transpose(1, 2).contiguous() for t in (q, k, v)]

    def one(causal: bool) -> None:
        kernel = example("flash_attention")["flash_attention"](1, length, heads, dim, causal)
        work = 4 * heads * length**2 * dim / (1 + causal)
        attend = torch.nn.functional.scaled_dot_product_attention
        peer = work, lambda: attend(*by_head, is_causal=causal)
        name = f"examples/flash_attention.py{', causal' * causal}, torch"
        compare(name, "GFLOP/s", (work, lambda: kernel(q, k, v)), peer)
        ours = work, lambda: ops.attention(q, k, v, causal=causal)
        torch.testing.assert_close(ours[1]().float(), peer[1]().transpose(1, 2), atol=2e-2, rtol=0)
        compare(f"attention{', causal' * causal}, torch's fp32", "GFLOP/s", ours, peer)
        narrow = [t.bfloat16() for t in by_head]
        peer = work, lambda: attend(*narrow, is_causal=causal)
        compare(f"attention{', causal' * causal}, torch's bf16", "GFLOP/s", ours, peer)

    for causal in (False, True):
        one(causal)


def time_ascend(_: argparse.Namespace) -> None:
    """The programs in the Ascend dialect, against their twins in the main one with equal tiles."""
    import torch

    import tilewright
    from tilewright.compat.devices import DeviceMapping

    sys.path.append(str(EXAMPLES / "ascend"))
    gemms, attentions = example("ascend/gemm"), example("ascend/flash_attention")

    def one(name: str, work: int, ours: Callable[[], Any], twin: Callable[[], Any]) -> None:
        compare(f"{name}, its twin", "GFLOP/s", (work, ours), (work, twin))

    for m, n, k in ((1024, 1024, 1024), (1000, 1100, 900)):
        a, b = torch.randn(m, k).half(), torch.randn(k, n).half()
        twin = tilewright.compile(classic_gemm(m, n, k, (128, 256, 128)), out_idx=-1)
        for name in ("gemm", "expert_gemm", "dynamic_gemm"):
            kernel = gemms[name](*(m, n, k) * (name != "dynamic_gemm"))
            one(
                f"{name} {m} x {n} x {k}",
                2 * m * n * k,
                *(functools.partial(f, a, b) for f in (kernel, twin)),
            )

    length, dim = 4096, 128
    inputs = torch.randn(3, 1, length, 1, dim).bfloat16()
    twin = example("flash_attention")["flash_attention"](1, length, 1, dim, False)
    with DeviceMapping("cpu"):
        workspaces = attentions["workspaces"](length, dim)
    for name, more in (("attention", []), ("expert_attention", workspaces)):
        ours = functools.partial(attentions[name](length, dim), *inputs.half(), *more)
        one(f"{name} {length} x {dim}", 4 * length**2 * dim, ours, functools.partial(twin, *inputs))


def time_rows(_: argparse.Namespace) -> None:
    import torch

    from tilewright import ops

    def one(dtype: Any) -> None:
        x, weight = torch.randn(OUT_OF_CACHE).to(dtype), torch.randn(OUT_OF_CACHE[1]).to(dtype)
        y, label = torch.empty(x.nbytes + 2048, dtype=torch.uint8), str(dtype).split(".")[1]
        # On some processors a copy is four times slower if both ends lie alike within their pages.
        ways = [
            functools.partial(ctypes.memmove, y.data_ptr() + offset, x.data_ptr(), x.nbytes)
            for offset in (0, 2048)
        ]
        copy = 2 * x.nbytes, *ways
        norm = copy[0], lambda: ops.rms_norm(x, weight)
        compare(f"rms_norm of {label}, memcpy", "GB/s", norm, copy)
        quantize = x.nbytes + x.numel(), lambda: ops.quantize(x, "e4m3")
        compare(f"quantize of {label} to e4m3, memcpy", "GB/s", quantize, copy)

    for dtype in (torch.bfloat16, torch.float32):
        one(dtype)


def time_few_rows(_: argparse.Namespace) -> None:
    import torch

    from tilewright import ops

    weight = torch.randn(WEIGHT)
    halved = weight.bfloat16()

    def one(label: str, rows: int, multiply: Callable[[Any], Any]) -> None:
        x, work = torch.randn(rows, WEIGHT[1]).bfloat16(), 2 * rows * weight.numel()
        peer = work, lambda: torch.nn.functional.linear(x, halved)
        name = f"{rows} x {label} weight, torch's bf16"
        compare(name, "GFLOP/s", (work, lambda: multiply(x)), peer)

    ways = {"bf16": functools.partial(ops.matmul, b=halved, transpose_b=True)}
    for label in ("fp8_block", "int8", "ternary", "int4", "mxfp4", "nvfp4"):
        ways[label] = functools.partial(ops.linear, weight=ops.prepare_weight(weight, label))
    for label, multiply in ways.items():
        for rows in (1, 4, 16):
            one(label, rows, multiply)


def time_route(_: argparse.Namespace) -> None:
    import torch

    from tilewright import ops

    logits = torch.randn(16384, 256)
    ours = logits.nbytes, lambda: ops.route(logits, 8)
    peer = logits.nbytes, lambda: logits.softmax(1).topk(8)
    compare("route, top 8 of 256, torch", "GB/s", ours, peer)


def time_gguf(arguments: argparse.Namespace) -> None:
    import torch

    sys.path.insert(0, str(EXAMPLES.parent / "tests" / "python"))
    from gguf_weights import assert_product, decoded, random_blocks
    from tilewright import ops

    (n, k), tokens = WEIGHT, 128
    a, b = torch.ones(tokens, k, dtype=torch.uint8), torch.ones(n, k, dtype=torch.int8)
    c = torch.empty(tokens, n, dtype=torch.int32)
    products = OneDnn(arguments.onednn).ways_of_bytes(a, b.T, c)
    memory = torch.ones(OUT_OF_CACHE_BYTES, dtype=torch.uint8)
    reads = [lambda: read_through(memory), lambda: memory.view(torch.float32).sum()]

    def one(name: str) -> None:
        given, x = random_blocks(name, n, k), torch.randn(tokens, k)
        weights = [ops.prepare_weight(given, f"gguf_{name}")]
        size = weights[0].nbytes
        weights += [copy.copy(weights[0]) for _ in range(OUT_OF_CACHE_BYTES // size)]
        for rows in (x, x[:1]):
            y = ops.linear(rows, weights[0], out_dtype=torch.float32)
            assert_product(y[:, -64:], rows, decoded(name, given)[-64:], name)
        ours = len(weights) * size, lambda: [ops.linear(x[:1], each) for each in weights]
        compare(f"{name}, 1 x {n} x {k}, a plain read", "GB/s", ours, (len(memory), *reads))
        work = 2 * tokens * n * k
        ours = work, lambda: ops.linear(x, weights[0])
        compare(f"{name}, {tokens} x {n} x {k}, oneDNN's int8", "GOP/s", ours, (work, *products))

    for name in arguments.formats:
        one(name)
    assert (c == k).all()


def time_wasm(_: argparse.Namespace) -> None:
    import torch

    sys.path.insert(0, str(EXAMPLES.parent / "tests" / "python"))
    from exports import bytes_of, export, spelled
    from gguf_weights import random_blocks
    from tilewright import ops

    (n, k), x = WEIGHT, torch.randn(1, WEIGHT[1])
    weight = ops.prepare_weight(random_blocks("q4_0", n, k), "gguf_q4_0")
    weights = [copy.copy(weight) for _ in range(OUT_OF_CACHE_BYTES // weight.nbytes)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        call = {"x": spelled(x, "m"), "out_dtype": "fp32", "weight": spelled(weight.codes)}
        call |= {"weight_scales": spelled(weight.scales), "weight_format": weight.format}
        export("linear", folder, "--target", "cpu:wasm", "--max-rows", 1, **call, weight_columns=k)
        for file, tensor in {"x": x, "codes": weight.codes, "scales": weight.scales}.items():
            (folder / file).write_bytes(bytes_of(tensor))
        (folder / "main.mjs").write_text(IN_NODE)
        words, pipe = ["node", "main.mjs", str(len(weights))], subprocess.PIPE
        with subprocess.Popen(words, cwd=folder, stdin=pipe, stdout=pipe, text=True) as node:

            def in_node() -> Any:
                print(file=node.stdin, flush=True)
                return torch.frombuffer(
                    bytearray.fromhex(next(node.stdout or iter(()))), dtype=x.dtype
                )

            size = len(weights) * weight.nbytes
            native = size, lambda: [ops.linear(x, each, out_dtype=x.dtype) for each in weights]
            compare(
                f"q4_0 in node, 1 x {n} x {k}, our native code", "GB/s", (size, in_node), native
            )
            wanted = native[1]()[0][0]
            torch.testing.assert_close(in_node(), wanted, rtol=0, atol=1e-5 * wanted.abs().max())


def time_compile(_: argparse.Namespace) -> None:
    import tilewright

    def cold(build: Callable[[], Any]) -> None:
        with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
            build()
        del os.environ["TILEWRIGHT_CACHE"]

    builds = {
        "the fp16 GEMM": lambda: tilewright.compile(classic_gemm(1024, 1024, 1024)),
        "examples/gemm.py": lambda: example("gemm")["linear_relu"](1024, 1024, 1024),
    }
    for name, build in builds.items():
        typical = median(seconds(functools.partial(cold, build)) for _ in range(5))
        print(f"cold compile of {name:36} {typical:7.2f} s")


PARTS = {name[5:]: part for name, part in globals().items() if name.startswith("time_")}


def keep_freed_memory() -> None:
    """Each large result would otherwise get new pages, which cost more than any kernel here."""
    trim_threshold, most_mappings = -1, -4
    LIBC.mallopt(trim_threshold, 2**31 - 1)
    LIBC.mallopt(most_mappings, 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--variant", help="by default, this processor's")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--onednn", default="libdnnl.so.3")
    parser.add_argument("--formats", nargs="+", default=["q4_0", "q4_k", "q8_0", "tq2_0"])
    arguments = parser.parse_args()

    import tilewright

    os.environ["TILEWRIGHT_TARGET"] = f"cpu:{arguments.variant}" if arguments.variant else "cpu"
    os.environ["TILEWRIGHT_THREADS"] = os.environ["OMP_NUM_THREADS"] = str(arguments.threads)
    os.environ["OMP_WAIT_POLICY"] = "passive"  # Or oneDNN's threads would spin while ours work.
    variant = tilewright.compile(classic_gemm(1, 1, 1)).target.partition(":")[2]
    if variant in ONEDNN_NAMES:
        os.environ["ONEDNN_MAX_CPU_ISA"] = ONEDNN_NAMES[variant]
        os.environ["ATEN_CPU_CAPABILITY"] = variant.partition("_")[0]
        os.environ["MKL_ENABLE_INSTRUCTIONS"] = variant.partition("_")[0].upper()
    tilewright.install_as_tilelang()
    keep_freed_memory()
    print(f"cpu:{variant}, {arguments.threads} thread{'s' * (arguments.threads > 1)}")
    for part in arguments.parts or PARTS:
        PARTS[part](arguments)


if __name__ == "__main__":
    main()
