"""SmolLM2-135M: the speed of examples/generate, and the perplexity with quantised layers.

On a GPU, the speed is that of seeded models with the sizes of Llama-3-8B's layers.
"""

import argparse
import concurrent.futures
import os
import runpy
import statistics
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))
import models
from cpu import OUT_OF_CACHE_BYTES, read_through, seconds
from timing import H100_BYTES_PER_MICROSECOND

LARGE = {
    "layers": 8,
    "width": 4096,
    "hidden": 14336,
    "heads": 32,
    "kv_heads": 8,
    "vocabulary": 32000,
}


def read_rate(threads):
    """Bytes in a second, by `memchr` over more than any cache holds."""
    parts = torch.ones(threads, OUT_OF_CACHE_BYTES // threads, dtype=torch.uint8)
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        least = min(seconds(lambda: list(pool.map(read_through, parts))) for _ in range(5))
    return parts.nbytes / least


def report(label, path, device, rate):
    """The model's head is its embedding, so a token reads the whole file."""
    runs = [(models.tokens_per_second(path, "--device", device)[0], rate()) for _ in range(3)]
    speed = statistics.median(tokens for tokens, _ in runs)
    size = models.weight_bytes(path)
    ratio = statistics.median(tokens * size / peer for tokens, peer in runs)
    print(f"{label:20}{speed:8.1f} tokens/s  {ratio:.2f} of the memory limit", flush=True)


def cpu(path):
    convert = runpy.run_path(ROOT / "examples/generate/convert.py")["convert"]
    for kind in ("f16", "q8_0", "q4_0"):
        convert(models.SMALL_MODEL, path, kind)
        for threads in sorted({1, len(os.sched_getaffinity(0))}):
            os.environ["TILEWRIGHT_THREADS"] = str(threads)
            report(f"{kind}, {threads} threads", path, "cpu", lambda n=threads: read_rate(n))


def cuda(path):
    for kind in ("q4_k", "q8_0"):
        models.write_model(path, [kind], LARGE, tied=True)
        report(kind, path, "cuda", lambda: H100_BYTES_PER_MICROSECOND * 1e6)


def perplexity(_):
    for format, group in [(None, None), ("fp8_block", None), ("int4", 32), ("int4", 128)]:
        value = models.perplexity(models.SMALL_MODEL, format, group)
        print(f"{format or 'float32':10}{group or '':5}{value:8.2f}", flush=True)


def main():
    parts = {part.__name__: part for part in (cpu, cuda, perplexity)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--program", default=models.PROGRAM, help="a build of `generate`")
    options = parser.parse_args()
    models.PROGRAM = options.program
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        for name in options.parts:
            parts[name](Path(folder) / "model.gguf")


if __name__ == "__main__":
    main()
