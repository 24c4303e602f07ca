"""Each example checks its own results against a reference."""

import runpy
from pathlib import Path

import pytest

import tilewright
from example_kernels import KERNELS
from tilewright import targets
from tilewright.compat.devices import DeviceMapping

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))
OTHER_ARCHITECTURES = ("sm_86", "sm_89", "sm_100", "sm_120")


def load(name):
    tilewright.install_as_tilelang()
    return runpy.run_path(str(EXAMPLES[0].with_stem(name)))


@pytest.mark.parametrize("name", [example.stem for example in EXAMPLES])
def test_example(target, name, capsys):
    with DeviceMapping(targets.torch_device(target)):
        load(name)["main"]()
    assert "reference" in capsys.readouterr().out


@pytest.mark.parametrize("architecture", OTHER_ARCHITECTURES)
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_example_compiles_for_other_gpus(kernel, architecture):
    function = load(kernel.example)[kernel.name].get_tir(**kernel.sizes, **kernel.small_tiles)
    compiled = tilewright.compile(function, target=f"cuda:{architecture}")
    assert compiled.report.binary.startswith(b"\x7fELF")


def test_every_example_is_listed():
    assert {kernel.example for kernel in KERNELS} == {example.stem for example in EXAMPLES}


HOPPER_PIPELINE = ["cp.async.bulk.tensor", "mbarrier.try_wait", "setmaxnreg", "wgmma.mma_async"]
FAST_FORMS = [
    ("linear_relu", "sm_90a", [*HOPPER_PIPELINE, "stmatrix", "cp.async.bulk.commit_group"]),
    ("matmul", "sm_90a", HOPPER_PIPELINE),
    ("int8_matmul", "sm_90a", HOPPER_PIPELINE),
    ("scaled_matmul", "sm_90a", HOPPER_PIPELINE),
    ("flash_attention", "sm_90a", [*HOPPER_PIPELINE, "shfl"]),
    ("sparse_attention", "sm_90a", ["cp.async.cg", "wgmma.mma_async"]),
    ("rms_norm", "sm_90a", ["uint4", "shfl"]),
    ("quantize", "sm_90a", ["uint4", "e4m3x2"]),
    ("gemv", "sm_90a", ["uint4"]),
    ("matmul", "sm_80", ["cp.async.cg", "ldmatrix", "mma.sync"]),
    ("split_k_matmul", "sm_80", ["cp.async.cg", "ldmatrix", "mma.sync"]),
]


@pytest.mark.parametrize(("name", "architecture", "instructions"), FAST_FORMS)
def test_example_takes_the_fast_forms(name, architecture, instructions):
    """Results cannot show this, and without a GPU neither can times."""
    [kernel] = [kernel for kernel in KERNELS if kernel.name == name]
    function = load(kernel.example)[name]
    options = function.options | {"target": f"cuda:{architecture}"}
    tiles = kernel.small_tiles if architecture == "sm_80" else {}
    compiled = tilewright.compile(function.get_tir(**kernel.sizes, **tiles), **options)
    assert compiled.remarks == []
    assert [text for text in instructions if text not in compiled.get_kernel_source()] == []
