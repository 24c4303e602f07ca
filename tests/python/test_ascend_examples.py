"""Each program in the Ascend dialect checks its own results against a float64 reference."""

import re
import runpy
from pathlib import Path

import pytest

import tilewright
from tilewright import targets
from tilewright.compat.devices import DeviceMapping
from tilewright.language import ascend

FOLDER = Path(__file__).parents[2] / "examples" / "ascend"
NAMES = sorted(file.stem for file in FOLDER.glob("*.py") if file.stem != "checking")


@pytest.fixture
def check(target, monkeypatch, capsys):
    def run(name, size):
        tilewright.install_as_tilelang()
        monkeypatch.syspath_prepend(FOLDER)
        cases = runpy.run_path(str(FOLDER / f"{name}.py"))[size]
        with DeviceMapping(targets.torch_device(target)):
            for function, *arguments in cases:
                function(*arguments)
        assert capsys.readouterr().out.count("matches the reference") >= len(cases) > 0

    return run


@pytest.mark.parametrize("name", NAMES)
def test_at_a_small_size(target, check, name, pytestconfig):
    if target == "sim:sm_80" and not pytestconfig.getoption("--full"):
        pytest.skip("only with --full")
    check(name, "SMALL")


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_at_full_size(target, check, name):
    if targets.is_simulated(target) or target == "cuda:sm_80":
        pytest.skip("it is for the CPU and for Hopper")
    check(name, "FULL")


@pytest.mark.full
def test_the_examples_use_every_operation():
    text = "".join(file.read_text() for file in FOLDER.glob("*.py"))
    supported = {n for n, f in ascend.NAMES.items() if f.__name__ != "refuse" and "npuir" not in n}
    assert supported - set(re.findall(r"\bT\.(\w+)", text)) == set()
