"""`tilewright info` and `tilewright cache`."""

import os
import re

import pytest

from runner import command


def findings(status=0, **variables):
    text = command("info", status=status, env=os.environ | variables)
    return {part[:12].strip(): part[12:] for part in re.split(r"\n(?=\S)", text.strip())}


def test_it_says_what_it_found():
    found = findings(TILEWRIGHT_THREADS="3", TILEWRIGHT_TARGET="sim")
    assert found["target"] == "sim:sm_90a"
    assert found["processor"].endswith(", 3 threads")
    assert os.access(found["C compiler"], os.X_OK)
    assert found["cache"].startswith(os.environ["TILEWRIGHT_CACHE"])
    assert re.match(r"for CUDA \d|.*\n +-> to run on a GPU, install", found["driver"])
    assert re.fullmatch(r"1[23]\.\d+, /.*libnvrtc.*", found["NVRTC"])


@pytest.mark.parametrize(
    ("variable", "value", "subject", "problem"),
    [
        ("PATH", "/nowhere", "C compiler", "runs on the simulator"),
        ("TILEWRIGHT_CC", "false", "C compiler", "false"),
        ("TILEWRIGHT_CACHE", "/dev/null/kernels", "cache", "cannot be written"),
        ("TILEWRIGHT_CACHE_SIZE", "plenty", "cache", "plenty"),
        ("TILEWRIGHT_TARGET", "tpu", "target", "tpu"),
        ("TILEWRIGHT_THREADS", "0", "processor", "from 1 to"),
    ],
)
def test_it_says_how_to_mend_a_fault(variable, value, subject, problem):
    variables = {"TILEWRIGHT_TARGET": "cpu", variable: value}
    found, remedy = findings(1, **variables)[subject].rsplit("\n", 1)
    assert problem in found and remedy.lstrip().startswith("-> ")


def test_what_the_default_target_does_not_need_is_no_failure():
    assert "-> install gcc" in findings(TILEWRIGHT_TARGET="sim", PATH="/nowhere")["C compiler"]


def test_clearing_the_cache_removes_only_its_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / f"{'a' * 64}.entry").write_text("a kernel")
    assert command("cache") == f"{tmp_path}\t8 bytes\n"
    assert command("cache", "--clear") == f"{tmp_path}\t0 bytes\n"
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]
