"""Each example checks its own results against a reference."""

import runpy
from pathlib import Path

import pytest

import tilewright
from tilewright import targets
from tilewright.compat.devices import DeviceMapping

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
OTHER_ARCHITECTURES = ("sm_86", "sm_89", "sm_100", "sm_120")

# These GPUs have 99 KiB of shared memory for a block, which the default tiles exceed.
SMALL_TILES = {
    "dynamic_gemm": lambda m: m["matmul"].get_tir(block_n=128, stages=2),
    "flash_attention": lambda m: m["flash_attention"].get_tir(1, 512, 2, 128, block_n=32),
    "fp8_linear": lambda m: m["scaled_matmul"].get_tir(512, 1024, stages=2),
    "fp8_linear-quantize": lambda m: m["quantize"].get_tir(1024),
    "gemm": lambda m: m["linear_relu"].get_tir(512, 512, 512, block_n=128, stages=2),
    "gemv": lambda m: m["gemv"].get_tir(512, 1024),
    "int8_gemm": lambda m: m["int8_matmul"].get_tir(M=512, N=512, K=512, block_n=128, stages=2),
    "rms_norm": lambda m: m["rms_norm"].get_tir(7168),
    "sparse_attention": lambda m: m["sparse_attention"].get_tir(64, 64, block_h=16, block_n=16),
    "split_k_gemm": lambda m: m["split_k_matmul"].get_tir(64, 256, 2048),
}


def load(name):
    tilewright.install_as_tilelang()
    return runpy.run_path(str(EXAMPLES[0].with_stem(name)))


@pytest.mark.parametrize("name", [example.stem for example in EXAMPLES])
def test_example(target, name, capsys):
    with DeviceMapping(targets.torch_device(target)):
        load(name)["main"]()
    assert "reference" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", OTHER_ARCHITECTURES)
@pytest.mark.parametrize("name", SMALL_TILES)
def test_example_compiles_for_other_gpus(name, architecture):
    function = SMALL_TILES[name](load(name.partition("-")[0]))
    kernel = tilewright.compile(function, target=f"cuda:{architecture}")
    assert kernel.report.cubin.startswith(b"\x7fELF")
