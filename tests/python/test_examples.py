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
    assert compiled.report.cubin.startswith(b"\x7fELF")


def test_every_example_is_listed():
    assert {kernel.example for kernel in KERNELS} == {example.stem for example in EXAMPLES}
