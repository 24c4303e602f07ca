"""Forks, many shapes and the autotuner cause no surprise compile, hang or change to a tensor."""

import subprocess
import sys

import torch

import tilewright
import tilewright.language as T
from harness import assert_equal
from tilewright.autotuner import set_autotune_inputs


def make_increment(tile):
    n = T.dynamic("n")

    @T.prim_func
    def increment(X: T.Tensor((n, 8), "float32")):
        with T.Kernel(T.ceildiv(n, tile)) as block:
            rows = T.alloc_shared((tile, 8), "float32")
            T.fill(rows, 1)
            T.atomic_add(X[block * tile, 0], rows)

    return increment


def test_five_hundred_sizes_compile_once(target, monkeypatch, tmp_path):
    """A dump has a folder for each variant that was lowered."""
    monkeypatch.setenv("TILEWRIGHT_DUMP", str(tmp_path))
    kernel, x = tilewright.compile(make_increment(64)), torch.zeros(500, 8)
    for count in range(501):
        kernel(x[:count])
    assert len(list(tmp_path.iterdir())) == 1
    assert_equal(x[:, 0], torch.arange(500, 0, -1))


def test_tuning_skips_a_bad_candidate_and_leaves_the_callers_tensors_alone(target):
    tuned = tilewright.autotune([{"tile": 2**20}, {"tile": 0}, {"tile": 4}])
    x = torch.zeros(9, 8)
    with set_autotune_inputs(x):
        kernel = tuned(tilewright.jit(make_increment))()
    assert kernel.config == {"tile": 4} and kernel.latency > 0
    kernel(x)
    assert (x == 1).all()


FORKS = """
import os, numpy, tilewright, tilewright.language as T

def check(value):
    @T.prim_func
    def fill(X: T.Tensor((8, 64), "int32")):
        with T.Kernel(8) as row:
            T.fill(X[row, :], value)

    assert tilewright.compile(fill, target="cuda:sm_80").report.binary
    tilewright.compile(fill, target="sim")(x := numpy.zeros((8, 64), "int32"))
    assert (x == value).all()

for value in (1, 2):
    if os.fork() == 0:
        check(value + 10)
        os._exit(0)
    assert os.wait()[1] == 0
    check(value)
"""


def test_a_child_forked_before_or_after_a_compile_can_compile_and_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(tmp_path))
    (program := tmp_path / "forks.py").write_text(FORKS)
    subprocess.run([sys.executable, program], check=True, timeout=100)
