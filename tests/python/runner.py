"""The native command, and lists for it."""

import contextlib
import json
import sqlite3
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
COMMAND = ROOT / ("build/dev" if (ROOT / "build/dev").exists() else "carry") / "tilewright"
EXAMPLE = ROOT / "examples/cases.json"
QUICK = ("--target", "cpu", "--protocol", "graph")


def gemm(m=4, n=16, k=32, name=None, **more):
    case = {"type": "gemm", "args": {"m": m, "n": n, "k": k, **more}}
    return case if name is None else {**case, "name": name}


def moe(**args):
    sizes = {"num_tokens": 9, "hidden": 96, "intermediate": 144, "num_experts": 6, "top_k": 2}
    return {"type": "moe_gemm", "args": sizes | args}


def operand(rows, static, dtype="ue8m0", **more):
    scale = {"dtype": dtype, "group": [rows, 128], "static": static}
    return {"dtype": "e4m3", "scale": scale, **more}


def save(folder, content, name="list.json"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return path


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen([COMMAND, *map(str, words)], **pipes, **options)


def command(*words, status=0, **options):
    """What it printed: to standard output if it succeeded, and else to both."""
    with start(*words, **options) as process:
        out, errors = process.communicate(timeout=200)
    assert process.returncode == status, out + errors
    return out if status == 0 else out + errors


def results(folder):
    return json.loads((folder / "results.json").read_text())


def rows_of(folder, cases, *flags):
    out = folder / f"run{len(list(folder.iterdir()))}"
    command("bench", save(folder, cases), "--out", out, *QUICK, *flags)
    return results(out)["rows"]


def events(folder):
    with contextlib.closing(sqlite3.connect(folder / "journal.sqlite")) as journal:
        assert journal.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return journal.execute("SELECT case_id, status, record FROM events ORDER BY seq").fetchall()
