"""What `kernel.explain()` says, and that users' text stays text in its page."""

import re
import runpy
from pathlib import Path

import pytest
import torch

import tilewright
import tilewright.language as T
from pages import Page


def notes_at(explanation, source):
    """What the text says under the line that holds `source`."""
    lines = explanation.text.splitlines()
    start = next(i for i, line in enumerate(lines) if source in line) + 1
    end = next(
        i for i, line in enumerate([*lines, ""]) if i >= start and not re.match(r" +\| +\^", line)
    )
    return "\n".join(lines[start:end])


def strided(shared_stride, global_stride, dtype="float32"):
    @T.prim_func
    def kernel(X: T.Tensor(8192, dtype), Out: T.Tensor(32, dtype)):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared(2048, dtype)
            t = T.get_thread_binding()
            tile[t * shared_stride] = X[t * global_stride]
            Out[t] = tile[0]

    return tilewright.compile(kernel, target="sim")


@pytest.mark.parametrize(
    ("dtype", "stride", "conflicts", "efficiency"),
    [
        ("float32", 1, "no", 100),
        ("float32", 2, "2.0-way", 50),
        ("float32", 32, "32.0-way", 12),
        ("float32", 33, "no", 12),
        ("float16", 2, "no", 50),
        ("float64", 1, "no", 100),
        ("float64", 4, "4.0-way", 25),
    ],
)
def test_conflicts_and_efficiency_are_counted(dtype, stride, conflicts, efficiency):
    explanation = strided(stride, stride, dtype).explain()
    notes = notes_at(explanation, "tile[t * shared_stride]")
    assert f"{conflicts} bank conflicts" in notes and f"efficiency {efficiency}%" in notes
    assert "no bank conflicts" in notes_at(explanation, "Out[t] = tile[0]")


def test_arguments_decide_a_gather_and_are_left_alone():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(Index: T.Tensor(32, T.int32), X: T.Tensor(n)):
        with T.Kernel(1, threads=32):
            t = T.get_thread_binding()
            place = Index[t]
            X[place] = 1

    compiled, x = tilewright.compile(kernel, target="sim"), torch.zeros(600)
    assert "n = 1024" in compiled.explain().text
    for step, efficiency in (1, 100), (16, 12):
        explanation = compiled.explain(torch.arange(32, dtype=torch.int32) * step, x)
        assert f"efficiency {efficiency}%" in notes_at(explanation, "X[place] = 1")
    assert not x.any()
    with pytest.raises(tilewright.ArgumentError, match="`X`"):
        compiled.explain(torch.zeros(32, dtype=torch.int32), x.double())


@pytest.mark.parametrize(
    ("target", "gemm", "copy"),
    [
        ("cuda:sm_90a", "wgmma m64n256k16 bfloat16", "TMA load"),
        ("sim:sm_80", "mma.sync", "cp.async"),
    ],
)
def test_a_large_gemm(target, gemm, copy):
    tilewright.install_as_tilelang()
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/gemm.py"))
    function = example["linear_relu"].get_tir(8192, 8192, 2048, stages=3)
    explanation = tilewright.compile(function, target=target).explain()
    assert gemm in notes_at(explanation, "T.gemm(")
    assert copy in notes_at(explanation, "T.copy(A[")
    assert "efficiency" in notes_at(explanation, "T.copy(acc")
    assert re.search(r"registers +\d+ a thread", explanation.text)
    assert re.search(r"occupancy +1 block on a multiprocessor", explanation.text)
    assert re.search(r"49152 +`a`, bfloat16 \(3, 128, 64\), 3 stages, 128-byte", explanation.text)
    picture = explanation.text.split("Fragment `acc`")[1].splitlines()
    assert picture[1].split()[:10] == list("0011223300") and picture[2].split()[0] == "4"


def test_remarks_stand_at_their_lines():
    @T.prim_func
    def kernel(X: T.Tensor((32, 32))):
        with T.Kernel(1):
            tile, total = (
                T.alloc_fragment((32, 32), T.float32),
                T.alloc_fragment((32, 32), T.float32),
            )
            T.copy(X, tile)
            for i, j in T.Parallel(32, 32):
                total[i, j] = tile[i, j] + tile[j, i]
            T.copy(total, X)

    explanation = tilewright.compile(kernel, target="sim").explain()
    assert "remark: `tile` passes through" in notes_at(explanation, "T.Parallel(32, 32)")
    assert "passes through" in explanation.html


def test_a_kernel_that_faults_or_never_ends_is_still_explained():
    @T.prim_func
    def kernel(Flag: T.Tensor(1, T.int32)):
        with T.Kernel(1, threads=32):
            while Flag[0] == 0:
                T.sync_warp()

    assert re.search("cut short.*deadlock", tilewright.compile(kernel, target="sim").explain().text)


def test_the_page_stands_alone_and_keeps_source_as_text(tmp_path):
    markup = '</td><script src="x">\'&amp;\x1b[2J</script>'
    source = tmp_path / "<img src=x onerror=y>.py"
    source.write_text(
        "import tilewright.language as T\n"
        "@T.prim_func\n"
        "def kernel(Größe: T.Tensor(64)):\n"
        f"    with T.Kernel(1):  # {markup}\n"
        "        é = T.alloc_fragment(64, T.float32)\n"
        "        T.fill(é, 1)\n"
        "        T.copy(é, Größe)\n"
    )
    explanation = tilewright.compile(runpy.run_path(str(source))["kernel"], target="sim").explain()
    explanation.save(tmp_path / "page.html")
    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    text = "".join(page.texts)
    assert markup in text and source.name in text and "Größe" in text
    assert "svg" in page.tags and not page.tags & {"script", "img", "link", "iframe"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert "\x1b" not in repr(explanation) and "T.fill(é, 1)" in str(explanation)
