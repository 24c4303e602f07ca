"""The places where a package launches a kernel, and which of them a trace passes through."""

import ast
import contextlib
import functools
import sys
from pathlib import Path

import tilewright.language as T

PEERS = Path(__file__).resolve().parents[2] / "peers"
LAUNCHES = ("Kernel", "ClusterKernel")


def make_importable():
    if not (PEERS / "pinned").exists():
        raise SystemExit(f"{PEERS} is missing: run tools/get-peers")
    sys.path.insert(0, str(PEERS))


@functools.cache
def in_file(file):
    """For each launch, its lines and its name: `path:line`."""
    path = Path(file).resolve()
    if not path.is_relative_to(PEERS) or "Kernel(" not in (text := path.read_text()):
        return {}
    return {
        range(node.lineno, node.end_lineno + 1): f"{path.relative_to(PEERS)}:{node.lineno}"
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.Call) and ast.unparse(node.func) in (f"T.{x}" for x in LAUNCHES)
    }


def in_package(package):
    files = sorted((PEERS / package).rglob("*.py"))
    return [name for file in files for _, name in sorted(in_file(file).items(), key=_first_line)]


def _first_line(site):
    return site[0].start


def in_code(code):
    """Those whose text is inside a function."""
    lines = {line for *_, line in code.co_lines()}
    found = [name for span, name in in_file(code.co_filename).items() if span.start in lines]
    nested = [constant for constant in code.co_consts if isinstance(constant, type(code))]
    return found + [name for inner in nested for name in in_code(inner)]


@contextlib.contextmanager
def watching():
    """Gives a list of the sites that are traced inside the block."""
    entered = []

    def watched(real):
        def launch(*args, **kwargs):
            frame = sys._getframe(1)
            spans = in_file(frame.f_code.co_filename)
            entered.extend(name for span, name in spans.items() if frame.f_lineno in span)
            return real(*args, **kwargs)

        return launch

    module = vars(sys.modules["tilelang.language"])
    real = {name: module[name] for name in LAUNCHES if hasattr(T, name)}
    module.update({name: watched(launch) for name, launch in real.items()})
    try:
        yield entered
    finally:
        module.update(real)
