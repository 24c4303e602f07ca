"""Runs of `tilewright bench`: their results, and that they survive whatever stops them."""

import contextlib
import json
import os
import pty
import random
import re
import resource
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest
import torch

from runner import (
    COMMAND,
    EXAMPLE,
    QUICK,
    command,
    events,
    gemm,
    moe,
    operand,
    results,
    rows_of,
    save,
    start,
)
from tilewright import _core


def small(count):
    return [
        {"type": "rms_norm", "args": {"x": f"fp32[{8 + i},16]", "eps": 0}} for i in range(count)
    ]


def finished(text):
    return re.findall(r"\] ok (\S+)", text)


def described(dtype, scale, group, static, **more):
    return {"dtype": dtype, "scale": {"dtype": scale, "group": group, "static": static}, **more}


def narrow_cases(tokens):
    pairs = [("nvfp4", "nvfp4"), ("fp8", "mxfp4"), ("bf16", "int4"), ("int8", "int8")]
    whole = described("e4m3", "fp32", [-1, -1], True)
    return [
        *(gemm(tokens, 24, 352, dtype_a=a, dtype_b=b) for a, b in [*pairs, ("fp4", "fp4")]),
        gemm(tokens, dtype_a="int4", dtype_b="int4", dtype_out="int32"),
        gemm(tokens, a={**whole, "input": "e4m3"}, b=whole),
        gemm(tokens, a=described("e4m3", "fp32", [1, -1], False), b=whole, bias=True),
        gemm(tokens, k=96, a={"dtype": "fp16"}, b=described("int4", "fp16", [1, 32], True)),
        *(moe(num_tokens=tokens, dtype_act=a, dtype_weight=b) for a, b in pairs),
        moe(num_tokens=tokens, expert_parallel_size=4, expert_distribution="zipf"),
        moe(
            dtype_act="fp8",
            dtype_weight="fp8",
            n_shared_experts=1,
            expert_distribution="single_hot",
        ),
    ]


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_narrow_products_and_experts_pass_their_checks(tmp_path, target):
    if target == "cuda" and _core.gpu_count() == 0:
        pytest.skip("needs a GPU")
    flags = "--target", target, "--protocol", "graph", "--samples", "512", "--allow-busy"
    command("bench", save(tmp_path, narrow_cases(5)), "--out", tmp_path / "run", *flags)
    assert [row["status"] for row in results(tmp_path / "run")["rows"]] == ["ok"] * 15


def assert_each_finished_once(out, count, announced=()):
    done = [case for case, status, _ in events(out) if status == "ok"]
    assert len(done) == len(set(done)) == count
    assert len(announced) == len(set(announced)) and set(announced) <= set(done)
    assert [row["status"] for row in results(out)["rows"]] == ["ok"] * count


def worker_of(process):
    return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())


@contextlib.contextmanager
def under_way(*words):
    """A run that has finished a case, and is in the middle of another."""
    with start("bench", *words) as process:
        assert any(finished(line) for line in process.stdout)
        yield process


def test_a_small_list_passes_on_the_cpu(tmp_path):
    command("bench", EXAMPLE, "--out", tmp_path, "--target", "cpu")
    found = results(tmp_path)
    run, rows = found["run"], found["rows"]
    assert found["schema_version"] == "1" and run["is_complete"]
    assert re.fullmatch(r"\d{8}T\d{6}Z-\S+-[0-9a-f]{5}", run["id"])
    assert {"cluster", "operatorx_version", "operatorx_git_sha", "hostname", "env"} < set(run)
    assert run["started_at"] <= run["finished_at"] and run["health"]["processes"] == "unknown"
    listed = {json.dumps(case["args"], sort_keys=True) for case in json.loads(EXAMPLE.read_text())}
    assert {json.dumps(row["op"]["args"]) for row in rows} == listed
    for row in rows:
        assert (row["status"], row["protocol"], row["testlist"]) == ("ok", "october", "cases")
        samples = row["metrics"]["samples_us"]
        assert len(samples) == 10 and row["metrics"]["latency_us"] == sorted(samples)[5] > 0
        assert [row["checks"][when]["results"][0]["checked"] for when in ("before", "after")] == [
            64,
            64,
        ]
    (flat,) = (row for row in rows if row["op"]["args"].get("dtype_a") == "fp8")
    assert flat["work"]["scheme"] == "e4m3, dynamic ue8m0 1x128; e4m3, static ue8m0 128x128"
    assert flat["metrics"]["tflops"] == pytest.approx(
        2e-6 * 8 * 208 * 320 / flat["metrics"]["latency_us"]
    )


def kinds_of_scales():
    of_a = [operand(1, False, "fp32"), operand(1, True, input="e4m3")]
    of_b = [operand(128, True), operand(1, True, "fp32")]
    return [gemm(8, 144, 256, a=a, b=b) for a, b in zip(of_a, of_b, strict=True)]


def test_other_kinds_of_scales(tmp_path):
    rows = rows_of(tmp_path, kinds_of_scales())
    assert [row["status"] for row in rows] == ["ok", "ok"]
    assert sorted(row["work"]["operators"] for row in rows) == [["linear"], ["quantize", "linear"]]


def test_validation(tmp_path):
    command("bench", "--validate", "--max-memory", "1G", "--out", tmp_path, "--target", "cpu")
    rows = {row["op"]["name"]: row for row in results(tmp_path)["rows"]}
    assert rows["finite_bf16"]["checks"]["before"]["results"][0]["checked"] == 65280 * 128
    assert rows["finite_bf16"]["status"] == rows["exponent_boundaries"]["status"] == "ok"
    assert rows["inputs_beyond_2_32"]["reason"] == "skipped_memory"


def test_what_only_the_device_or_the_operator_refuses(tmp_path):
    mismatched = {"type": "matmul", "args": {"a": "fp32[4,8]", "b": "fp32[9,4]"}}
    rows = rows_of(tmp_path, [mismatched, gemm(2**24, 2**24, 8), *small(1)])
    assert [row.get("reason") for row in rows] == ["invalid_args", None, "skipped_memory"]
    assert "`b` must have shape (8, 4)" in rows[0]["message"]


def test_the_same_command_resumes_and_another_is_refused(tmp_path):
    out, cases = tmp_path / "out", save(tmp_path, [*small(2), gemm(0)])
    words = "bench", cases, "--out", out, *QUICK
    command(*words)
    before = events(out), results(out)
    assert "0 cases to run" in command(*words)
    said = command(*words, "--samples", "8", "--filter", "m > 8", status=2)
    assert (
        "settings.samples was 64, and is now 8" in said and "plan.cases was 3, and is now 1" in said
    )
    said = command(*words, status=2, env={**os.environ, "TILEWRIGHT_THREADS": "77"})
    assert re.search(r"hardware.threads was \d+, and is now 77", said)
    assert (events(out), results(out)) == before


def test_files_of_others_are_left_alone(tmp_path):
    words = "bench", EXAMPLE, "--out", tmp_path, *QUICK
    save(tmp_path, b"theirs", "results.json")
    assert "no journal" in command(*words, status=2)
    journal = save(tmp_path, b"not a database, but long enough to have a header", "journal.sqlite")
    assert "not a database" in command(*words, status=2)
    journal.unlink()
    with contextlib.closing(sqlite3.connect(journal)) as other:
        other.execute("CREATE TABLE theirs (x)")
    assert "is not a journal" in command(*words, status=2)
    assert (tmp_path / "results.json").read_text() == "theirs"


@pytest.mark.parametrize(
    ("blow", "reason"), [(signal.SIGSEGV, "crashed"), (signal.SIGSTOP, "timeout")]
)
def test_a_crash_or_a_hang_costs_one_case(tmp_path, blow, reason):
    rows_of(tmp_path, small(1))  # With the kernels compiled, no other case is near the limit.
    out = tmp_path / "out"
    words = save(tmp_path, small(200)), "--out", out, "--timeout", "4", *QUICK
    with under_way(*words) as process:
        os.kill(worker_of(process), blow)
        process.communicate()
    assert process.returncode == 1
    assert [row["reason"] for row in results(out)["rows"] if row["status"] != "ok"] == [reason]
    assert len(finished(command("bench", *words))) == 1
    assert_each_finished_once(out, 200)


def test_an_interrupted_run_has_results_and_keeps_others_out(tmp_path):
    out = tmp_path / "out"
    words = save(tmp_path, small(200)), "--out", out, *QUICK
    with under_way(*words) as process:
        os.kill(worker_of(process), signal.SIGSTOP)
        assert "another `tilewright bench` is using" in command("bench", *words, status=2)
        assert "has not finished" in command("report", out)
        process.terminate()
        assert "not reached" in process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM and not results(out)["run"]["is_complete"]
    command("bench", *words)
    assert_each_finished_once(out, 200)


def test_no_finished_case_is_lost_or_doubled_by_200_kills(tmp_path):
    cases, chance, kills, runs = save(tmp_path, small(40)), random.Random(0), 0, 0
    rows_of(tmp_path, small(40))
    began = time.monotonic()
    rows_of(tmp_path, small(40))
    span = time.monotonic() - began
    while kills < 200:
        runs += 1
        out, announced, status = tmp_path / f"killed{runs}", [], None
        while status != 0:
            with start("bench", cases, "--out", out, *QUICK) as process:
                time.sleep(span * chance.random() ** 2 / 2 if kills < 200 else 0)
                if kills < 200:
                    process.kill()
                said, errors = process.communicate()
            announced += finished(said)
            status = process.returncode
            assert status in (0, -signal.SIGKILL), errors
            kills += status != 0
        assert_each_finished_once(out, 40, announced)
        assert {path.name for path in out.iterdir()} == {"journal.sqlite", "lock", "results.json"}


FULL_DISK = r"""
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>
ssize_t pwrite64(int file, const void* from, size_t size, off_t at) {
  static int writes;
  if (writes++ >= atoi(getenv("WRITES"))) return errno = ENOSPC, -1;
  typeof(pwrite64)* real = dlsym(RTLD_NEXT, "pwrite64");
  return real(file, from, size, at);
}
"""


def test_a_full_disk_loses_nothing(tmp_path):
    """The disk fills at a later write each time, so at every point of a transaction."""
    source, shim = save(tmp_path, FULL_DISK.encode(), "full.c"), tmp_path / "full.so"
    subprocess.run(["cc", "-D_GNU_SOURCE", "-shared", "-fPIC", source, "-o", shim], check=True)
    out, announced = tmp_path / "out", []
    words = "bench", save(tmp_path, small(150)), "--out", out, *QUICK
    for writes in range(100):
        said = command(
            *words, status=2, env={**os.environ, "LD_PRELOAD": shim, "WRITES": str(writes)}
        )
        assert "disk is full" in said and "the same command goes on" in said
        announced += finished(said)
    assert announced
    assert_each_finished_once(out, 150, announced + finished(command(*words)))


def test_a_limit_on_the_size_of_files_loses_nothing(tmp_path):
    out, cases = tmp_path / "out", save(tmp_path, small(20))
    words = "bench", cases, "--out", out, *QUICK

    def limited(size):
        limit = resource.RLIMIT_FSIZE, (size, size)
        return command(*words, status=2, preexec_fn=lambda: resource.setrlimit(*limit))

    announced = finished(limited(120_000))
    assert_each_finished_once(out, 20, announced + finished(command(*words)))
    assert announced and "the journal has every finished case" in limited(1000)
    assert_each_finished_once(out, 20)


def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    words = [COMMAND, "bench", save(tmp_path, small(4)), "--out", tmp_path / "out", *QUICK]
    subprocess.run(words, stderr=theirs, stdout=subprocess.DEVNULL, check=True)
    assert re.search(rb"\r\[#{18} {6}\] 3/4, \d+:\d\d left", os.read(ours, 4096))
    os.close(ours)
    os.close(theirs)


@pytest.mark.gpu
@pytest.mark.skipif(_core.gpu_count() == 0, reason="needs a GPU")
def test_on_a_gpu(tmp_path):
    torch.zeros(1, device="cuda")  # So another process is using it.
    words = "bench", EXAMPLE, save(tmp_path, kinds_of_scales()), "--target", "cuda", "--out"
    assert "not fit to measure on" in command(*words, tmp_path / "out", status=2)
    with under_way(*words[1:], tmp_path / "out", "--allow-busy") as process:
        process.send_signal(signal.SIGSTOP)
        second = command(*words, tmp_path / "other", "--allow-busy", status=2)
        process.send_signal(signal.SIGCONT)
        process.communicate()
    assert "another `tilewright bench` is using the" in second
    assert_each_finished_once(tmp_path / "out", 8)
    peers = [row["metrics"].get("peer", {}) for row in results(tmp_path / "out")["rows"]]
    assert not [peer for peer in peers if "timing" in peer.get("message", "")]
    assert sum("ratio" in peer for peer in peers) >= 5
