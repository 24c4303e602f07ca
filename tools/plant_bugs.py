"""Plants one-line bugs in the compiler, one at a time, and times the fuzzer at finding each.

The sources and the build are left alone: a changed copy of one file is compiled in a scratch
folder, and linked into a fuzzer of its own. Fails if a bug survives.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent


class Bug(NamedTuple):
    name: str
    file: str
    right: str
    wrong: str


BUGS = [
    Bug(
        "a negative quotient's bound takes the wrong divisor",
        "expr/facts.cpp",
        "a.low < 0 ? b.low : b.high",
        "b.high",
    ),
    Bug(
        "a negated `<` stays strict",
        "expr/simplify.cpp",
        "case Op::Lt: return b <= a;",
        "case Op::Lt: return b < a;",
    ),
    Bug(
        "a rest may equal the factor taken out of a division",
        "expr/simplify.cpp",
        "within(0, factor - 1)",
        "within(0, factor)",
    ),
    Bug(
        "digits are joined across a gap",
        "layout/layout.cpp",
        "last->stride * last->extent == digit.stride",
        "last->stride * last->extent <= digit.stride",
    ),
    Bug(
        "the first slot of padding counts as real",
        "layout/layout.cpp",
        "coordinates[axis] < shape[axis]",
        "coordinates[axis] <= shape[axis]",
    ),
    Bug(
        "narrow panels swizzle on every row",
        "layout/panels.cpp",
        "row / (128 / panels.width_bytes) %",
        "row %",
    ),
    Bug(
        "no barrier for a write after a read",
        "passes/insert_barriers.cpp",
        "a.writes || b.writes ||",
        "a.writes ||",
    ),
    Bug(
        "barriers ignore a loop's back edge",
        "passes/insert_barriers.cpp",
        "if (state == before) break;",
        "break;",
    ),
    Bug(
        "a store may miss a fragment's replicas",
        "passes/infer_layouts.cpp",
        "(!use.writes || known->second.replicas() == layout.replicas())",
        "true",
    ),
    Bug(
        "a clear is folded into every trip",
        "passes/tile_rewrites.cpp",
        "is_loop ? kept_by(inner, zeros) : zeros",
        "zeros",
    ),
    Bug(
        "negative indices are not guarded",
        "passes/addresses.cpp",
        "inside && access->args[i] >= 0 &&",
        "inside &&",
    ),
    Bug(
        "a loop of one trip is dissolved with its `break`",
        "passes/simplify.cpp",
        "jumps_out(loop->body)",
        "false",
    ),
    Bug(
        "a bounded loop runs one iteration too many",
        "passes/house_fragments.cpp",
        "loop.vars[i] < loop.extents[i]",
        "loop.vars[i] <= loop.extents[i]",
    ),
    Bug(
        "a rotated loop waits for one group too few",
        "gpu/rotate_pipelines.cpp",
        "{loop.stages - 2}",
        "{loop.stages - 1}",
    ),
    Bug(
        "no proxy fence after a producer's threads",
        "gpu/specialize_warps.cpp",
        "if (!turn.ring->by_tma) block.push_back",
        "if (false) block.push_back",
    ),
    Bug(
        "a reduction takes in padding",
        "gpu/lower_reduce.cpp",
        "takes_part && from.is_real(from.coordinates(place.rank(), slot))",
        "takes_part",
    ),
    Bug(
        "a vector's condition is tested in its first lane only",
        "gpu/vectorize.cpp",
        "at(branch.condition, 0) && at(branch.condition, lanes_ - 1)",
        "at(branch.condition, 0)",
    ),
    Bug(
        "TMA stores rows that end inside 16 bytes",
        "gpu/tma.cpp",
        "stores && !facts.proves_multiple(tensor->shape.back(), 128 / bits)",
        "false",
    ),
    Bug(
        "the last band of the grid is taken to be whole",
        "gpu/order_tiles.cpp",
        "min(grid[1] - top, band)",
        "Expr(band)",
    ),
    Bug(
        "shared memory is reused across a loop's back edge",
        "gpu/shared_memory.cpp",
        "if (repeats || is_concurrent ||",
        "if (is_concurrent ||",
    ),
]


def with_output(command: str, output: Path) -> list[str]:
    words = shlex.split(command)
    words[words.index("-o") + 1] = str(output)
    return words


def planted(bug: Bug) -> str:
    text = (ROOT / "src" / bug.file).read_text()
    if text.count(bug.right) != 1:
        sys.exit(f"src/{bug.file} must have `{bug.right}` exactly once: update this bug")
    return text.replace(bug.right, bug.wrong)


def build_fuzzer(bug: Bug, build: Path, scratch: Path) -> Path:
    source = str(ROOT / "src" / bug.file)
    copy, compiled, fuzzer = scratch / "bug.cpp", scratch / "bug.o", scratch / "fuzzer"
    copy.write_text(planted(bug))
    entries = json.loads((build / "compile_commands.json").read_text())
    command = next(entry["command"] for entry in entries if entry["file"] == source)
    words = [str(copy) if word == source else word for word in with_output(command, compiled)]
    subprocess.run([*words, "-w"], cwd=build, check=True)

    # An object that comes before the library takes the place of the library's own.
    commands = ["ninja", "-t", "commands", "-s", "tilewright_fuzz"]
    link = subprocess.check_output(commands, cwd=build, text=True)
    words = [word for word in with_output(link, fuzzer) if word not in (":", "&&")]
    subprocess.run([words[0], str(compiled), *words[1:]], cwd=build, check=True)
    return fuzzer


def hunt(fuzzer: Path, options: list[str]) -> tuple[float, str | None]:
    """The seconds taken, and the line that reports the first failure, if there was one."""
    start = time.monotonic()
    run = subprocess.run(
        [str(fuzzer), "--programs", "1000000", "--failures", "1", *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    seconds = time.monotonic() - start
    if run.returncode == 0:
        return seconds, None
    report = re.search(r"^(stopped in )?(expression|layout|program) \d+.*", run.stdout, re.M)
    if report is None:
        sys.exit(f"the fuzzer did not run:\n{run.stdout}")
    return seconds, report[0]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Other options go to the fuzzer.", allow_abbrev=False
    )
    parser.add_argument("build", type=Path, help="a folder in which tilewright_fuzz is built")
    parser.add_argument("--only", type=int, nargs="+", metavar="N", help="the bugs' numbers")
    parser.add_argument("--seconds", default="300", help="the limit for each bug (300)")
    arguments, options = parser.parse_known_args()
    chosen = arguments.only or range(1, len(BUGS) + 1)

    found = 0
    print("Seeds count from 0, so `program N` is found by the N + 1st program.")
    for number in chosen:
        bug = BUGS[number - 1]
        with tempfile.TemporaryDirectory() as scratch:
            fuzzer = build_fuzzer(bug, arguments.build.resolve(), Path(scratch))
            seconds, report = hunt(fuzzer, ["--seconds", arguments.seconds, *options])
        found += report is not None
        print(f"{number:2} {seconds:6.1f} s  {bug.file}: {bug.name}")
        print(f"{'':13}{(report or 'SURVIVED')[:150]}", flush=True)
    print(f"{found} of {len(chosen)} found")
    return 0 if found == len(chosen) else 1


if __name__ == "__main__":
    sys.exit(main())
