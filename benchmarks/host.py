"""Times what the host spends on the GEMM: compiling it, loading it, and launching it."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "examples"))

SIZES = (4096, 4096, 4096)


def compile_ours():
    import tilewright

    tilewright.install_as_tilelang()
    import dynamic_gemm

    start = time.perf_counter()
    function = dynamic_gemm.matmul.get_tir(SIZES)
    captured = time.perf_counter()
    report = tilewright.compile(function, target="cuda:sm_90a").report
    total = (time.perf_counter() - start) * 1e3
    own = (captured - start) * 1e3 + report.lowering_ms
    return {"total": total, "own": own, "cached": report.cached}


def compile_tilelang():
    import tilelang

    import dynamic_gemm

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    start = time.perf_counter()
    tilelang.compile(dynamic_gemm.matmul.get_tir(SIZES), target=target)
    return {"total": (time.perf_counter() - start) * 1e3}


def in_new_process(python, compiler, cache):
    environment = os.environ | {"TILEWRIGHT_CACHE": cache, "TILELANG_CACHE_DIR": cache}
    code = f"import host, json; print(json.dumps(host.{compiler.__name__}()))"
    paths = [str(HERE), *map(os.path.abspath, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    output = subprocess.check_output([python, "-c", code], env=environment, text=True)
    return json.loads(output.splitlines()[-1])


def time_compiles(args):
    cold, warm, peer = [], [], []
    for _ in range(args.repeats):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(in_new_process(sys.executable, compile_ours, cache))
            warm.append(in_new_process(sys.executable, compile_ours, cache))
            if args.tilelang:
                peer.append(in_new_process(args.tilelang, compile_tilelang, cache))
    assert not any(run["cached"] for run in cold) and all(run["cached"] for run in warm)

    def median(runs, name="total"):
        return statistics.median(run[name] for run in runs)

    print(f"cold compile, source to cubin     {median(cold):8.1f} ms")
    print(f"  of which capture and our passes {median(cold, 'own'):8.1f} ms")
    print(f"load from the disk cache          {median(warm):8.1f} ms")
    if peer:
        ratio = median(peer) / median(cold)
        print(f"TileLang's cold compile           {median(peer):8.1f} ms, {ratio:.1f} times ours")


def bare_launch_microseconds():
    with tempfile.TemporaryDirectory() as folder:
        program = f"{folder}/bare_launch"
        source = HERE / "bare_launch.cu"
        subprocess.check_call(["nvcc", "-O2", "-arch=native", source, "-lcuda", "-o", program])
        return float(subprocess.check_output(program))


def host_microseconds(call, argument_sets):
    """Batches are short, so that the stream's queue never fills and makes the host wait."""
    import torch

    samples = []
    for _ in range(51):
        start = time.perf_counter()
        for arguments in argument_sets:
            call(*arguments)
        samples.append((time.perf_counter() - start) * 1e6 / len(argument_sets))
        torch.cuda.synchronize()
    return statistics.median(samples)


def time_launches(args):
    import torch

    import tilewright

    tilewright.install_as_tilelang()
    import dynamic_gemm
    import int8_gemm

    bare = bare_launch_microseconds()
    print(f"bare driver launch, from C++      {bare:8.2f} us")
    sets = [tuple(matrices) for matrices in torch.randn(200, 3, 256, 256).bfloat16().cuda()]
    for label, sizes, out_idx in [
        ("warm launch", (256, 256, 256), None),
        ("  with dynamic sizes", None, None),
        ("  allocating its output", (256, 256, 256), -1),
    ]:
        kernel = tilewright.compile(dynamic_gemm.matmul.get_tir(sizes), out_idx)
        assert "cp.async.bulk.tensor" in kernel.get_kernel_source(), "the kernel uses no TMA"
        arguments = [matrices[:out_idx] for matrices in sets]
        a, b, c = sets[0]
        out = kernel(*arguments[0])
        expected = dynamic_gemm.reference(a, b)
        torch.testing.assert_close(c if out is None else out, expected, rtol=1e-2, atol=1e-2)
        ours = host_microseconds(kernel, arguments)
        print(f"{label:34}{ours:8.2f} us, {ours - bare:.2f} above bare")

    a, b = torch.ones(2, 256, 256, dtype=torch.int8, device="cuda")
    assert (int8_gemm.int8_matmul(a, b) == 256).all()
    ours = host_microseconds(int8_gemm.int8_matmul, [(a, b)] * len(sets))
    print(f"eager call, allocating its output {ours:8.2f} us, {ours - bare:.2f} above bare")


def main():
    parts = {"compile": time_compiles, "launch": time_launches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="only `launch` needs a GPU")
    parser.add_argument("--tilelang", metavar="PYTHON", help="an interpreter that has TileLang")
    parser.add_argument("--repeats", type=int, default=3, help="new processes for each figure")
    args = parser.parse_args()
    for name in [args.part] if args.part else parts:
        parts[name](args)


if __name__ == "__main__":
    main()
