"""`python -m tilewright`, and what it makes importable. Each program asserts for itself."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tilewright import _core

PROGRAMS = Path(__file__).parent / "programs"


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=200)


def output_of(*arguments):
    result = python(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_importing_loads_no_other_library_and_claims_no_other_name():
    code = "import sys, tilewright; print(*sys.modules, open('/proc/self/maps').read())"
    words = output_of("-c", code).split()
    assert not {"torch", "numpy", "tilelang", "tvm"} & set(words)
    assert not [word for word in words if "libcuda" in word or "libnvrtc" in word]


def test_a_file_runs_as_main_with_its_own_arguments():
    program = PROGRAMS / "numpy_only.py"
    printed = output_of("-m", "tilewright", "--target", "sim:sm_80", program, "--target", "x")
    assert printed == "sim:sm_80 ['--target', 'x']\n"


@pytest.mark.skipif(_core.gpu_count() > 0, reason="needs a machine with no GPU")
def test_with_no_gpu_a_source_that_asks_for_one_gets_the_cpu():
    asked = "auto", "cuda", "cuda:sm_86", "cuda -arch=sm_90", "llvm", "cpu:scalar", "sim:sm_80"
    got = output_of("-m", "tilewright", PROGRAMS / "targets.py", *asked).split()
    assert got[0].startswith("cpu:")
    assert got == [got[0]] * 5 + ["cpu:scalar", "sim:sm_80"]


def test_every_spelling_of_an_import_works():
    assert output_of("-m", "tilewright", "--target", "sim", PROGRAMS / "imports.py") == "done\n"


@pytest.mark.parametrize("name", ["cpu", "sim"])
def test_a_program_for_a_gpu_runs_on_the_host(name):
    assert output_of("-m", "tilewright", "--target", name, PROGRAMS / "devices.py") == "done\n"


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_program_for_an_npu_runs(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    output = output_of("-m", "tilewright", "--target", name, PROGRAMS / "ascend.py")
    assert output == "refused\ndone\n"


def test_a_module_runs_and_an_error_shows_the_users_lines_alone(monkeypatch):
    monkeypatch.chdir(PROGRAMS)
    result = python("-m", "tilewright", "--quick", "-m", "mistake")
    assert result.returncode == 1
    assert "tilewright.CompileError: " in result.stderr and "mistake.py:8: error" in result.stderr
    assert "capture" not in result.stderr


def test_a_missing_file():
    result = python("-m", "tilewright", "absent.py")
    assert result.returncode == 2 and "there is no file absent.py" in result.stderr
