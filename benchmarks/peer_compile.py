"""Times a cold compile of each of TileKernels' kernels for sm_90a, by us and by TileLang.

Each compiler has one new process and an empty cache, and compiles one kernel after another, from
the factory's call to the cubin. The factories' arguments are those of the quick tests.
"""

import argparse
import importlib
import json
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

ROOT = Path(__file__).resolve().parents[1]


def element_type(name):
    return importlib.import_module("tilelang.language").dtype(name)


def collect(folder):
    import pytest

    from tilewright.capture.dtypes import dtype

    os.environ["TILEWRIGHT_TARGET"] = "sim"
    pytest.main([str(ROOT / "tests/peers"), "-qq", "--tb=no", "-m", "not full"])
    with open(f"{folder}/builds", "wb") as file:
        pickler = pickle.Pickler(file)
        pickler.dispatch_table = {dtype: lambda each: (element_type, (str(each),))}
        pickler.dump(sys.modules["conftest"].builds)


def time_all(folder, compile):
    import tile_kernels.config
    import torch

    card = SimpleNamespace(multi_processor_count=132, shared_memory_per_multiprocessor=233472)
    torch.cuda.get_device_properties, torch.cuda.current_device = lambda _: card, lambda: 0
    assert tile_kernels.config.get_num_sms() == 132
    seconds = {}
    for site, (module, name, args, kwargs) in pickle.loads(
        Path(folder, "builds").read_bytes()
    ).items():
        factory, start = getattr(importlib.import_module(module), name), time.perf_counter()
        try:
            compile(factory, factory.get_tir(*args, **kwargs))
            seconds[site] = time.perf_counter() - start
        except Exception as failure:
            print(f"{site} failed: {str(failure)[:200]}", file=sys.stderr)
    Path(folder, "seconds").write_text(json.dumps(seconds))


def ours(folder):
    import tilewright

    tilewright.install_as_tilelang()
    os.environ["TILEWRIGHT_TARGET"] = "cuda:sm_90a"
    time_all(folder, lambda factory, function: tilewright.compile(function, **factory.options))


def theirs(folder):
    import tilelang

    target = tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"})
    # The package asks this module, which newer TileLang lacks, for the GPU, which may be absent.
    sys.modules["tilelang.utils.target"] = SimpleNamespace(determine_target=lambda **_: target)

    def compile(factory, function):
        tilelang.compile(
            function, factory.out_idx, target=target, pass_configs=factory.pass_configs
        )

    time_all(folder, compile)


def in_new_process(python, step, folder):
    paths = [str(ROOT / name) for name in ("benchmarks", "peers", "python")]
    cache = f"{folder}/{step.__name__}"
    environment = {"TILEWRIGHT_CACHE": cache, "TILELANG_CACHE_DIR": cache}
    environment["PYTHONPATH"] = os.pathsep.join(paths)
    code = f"import peer_compile; peer_compile.{step.__name__}({folder!r})"
    subprocess.check_call(
        [python, "-c", code], env=os.environ | environment, stdout=subprocess.DEVNULL
    )
    return None if step is collect else json.loads(Path(folder, "seconds").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tilelang", metavar="PYTHON", help="an interpreter that has TileLang")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(sys.executable, collect, folder)
        own = in_new_process(sys.executable, ours, folder)
        peer = in_new_process(options.tilelang, theirs, folder) if options.tilelang else {}

    for site, seconds in own.items():
        beside = f"{peer[site]:7.2f} s {peer[site] / seconds:6.1f} times" if site in peer else ""
        print(f"{site:84}{seconds:6.2f} s{beside}")
    print(f"{len(own)} kernels in {sum(own.values()):.1f} s")
    if both := own.keys() & peer.keys():
        totals = [sum(times[site] for site in both) for times in (peer, own)]
        ratios = [peer[site] / own[site] for site in both]
        print(
            f"{len(both)} compile in both: TileLang {totals[0]:.1f} s, ours {totals[1]:.1f} s,"
            f" {totals[0] / totals[1]:.1f} times faster"
            f" (median {statistics.median(ratios):.1f}, least {min(ratios):.1f})"
        )


if __name__ == "__main__":
    main()
