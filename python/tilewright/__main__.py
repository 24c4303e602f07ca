"""Runs a file or a module that imports `tilelang`, unchanged, on Tilewright."""

from __future__ import annotations

import argparse
import os
import re
import runpy
import sys
import traceback
from importlib.util import find_spec
from pathlib import Path

import tilewright
from tilewright import profiler, targets

USAGE = "python -m tilewright [--target TARGET] [--quick] (FILE | -m MODULE) [ARGS ...]"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tilewright", USAGE, __doc__)
    parser.add_argument("--target", help="cuda, cpu or sim, perhaps with an architecture: cpu:avx2")
    parser.add_argument("--quick", action="store_true", help="run each benchmark only once")
    parser.add_argument("-m", dest="module", action="store_true", help="run a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.program:
        parser.error("name a file, or a module after -m")
    if not arguments.module and not os.path.exists(arguments.program[0]):
        parser.error(f"there is no file {arguments.program[0]}")
    return arguments


def choose_target(requested: str | None) -> None:
    """A requested one goes into the environment, to override the source and reach children."""
    chosen = targets.canonical(requested or os.environ.get("TILEWRIGHT_TARGET") or None)
    os.environ.pop("TILEWRIGHT_TARGET", None)
    if chosen:
        os.environ["TILEWRIGHT_TARGET"] = chosen
    targets.map_gpu = targets.is_on_host()


def names_npu(words: list[str]) -> bool:
    """Whether a file on the command line has a device such as "npu:0" in it."""
    files = (Path(word) for word in words if word.endswith(".py") and os.path.isfile(word))
    return any(re.search(rb"""["']npu\b""", file.read_bytes()) for file in files)


def run(arguments: argparse.Namespace) -> None:
    choose_target(arguments.target)
    profiler.quick = arguments.quick
    has_torch = find_spec("torch") is not None
    tilewright.install_as_tilelang(has_torch and targets.is_on_host())
    if has_torch and not targets.is_on_host():
        from tilewright.compat import devices

        devices.map_devices("cuda", lazily=not names_npu(arguments.program))

    sys.argv = arguments.program
    if arguments.module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


def report(failure: tilewright.Error) -> None:
    """The program's own calls, without ours between them, and then the message."""
    ours = os.path.dirname(__file__) + os.sep, "<frozen runpy>", runpy.__file__
    frames = traceback.extract_tb(failure.__traceback__)
    if theirs := [frame for frame in frames if not frame.filename.startswith(ours)]:
        sys.stderr.write("Traceback (most recent call last):\n")
        sys.stderr.writelines(traceback.format_list(theirs))
    sys.stderr.write(f"tilewright.{type(failure).__name__}: {failure}\n")


if __name__ == "__main__":
    try:
        run(parse_arguments())
    except tilewright.Error as failure:
        report(failure)
        sys.exit(1)
