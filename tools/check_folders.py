"""Checks that each folder includes only the folders that it may, and that no file is too long."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MAX_LINES = 700

IR = {"support", "expr", "layout", "ir"}
MAY_INCLUDE = {
    "support": set(),
    "expr": {"support"},
    "layout": {"support", "expr"},
    "ir": {"support", "expr", "layout"},
    "lang": IR,
    "target": IR,
    "passes": IR | {"target"},
    "gpu": IR | {"target", "passes"},
    "runtime": {"support", "expr", "ir"},
    "cuda": IR | {"target", "runtime"},
    # The simulator decodes the hardware's formats by itself, so that it cannot share a mistake with
    # the compiler: it sees neither `layout`, `target` nor `gpu`.
    "sim": {"support", "expr", "ir", "runtime"},
    "cpu": IR | {"target", "passes", "gpu", "runtime"},
    "driver": IR | {"lang", "target", "passes", "gpu", "runtime", "cuda", "sim", "cpu"},
    "ops": {"support", "expr", "lang", "target", "runtime", "cpu", "driver"},
    "bench": {"support", "lang", "runtime", "cuda", "cpu", "driver", "ops"},
    "cli": {"support", "runtime", "driver", "ops", "bench"},
    "bindings": IR | {"lang", "runtime", "driver", "ops"},
}
PUBLIC_HEADERS = {
    "error.h": "support",
    "type.h": "support",
    "expr.h": "expr",
    "language.h": "lang",
    "expert.h": "lang",
    "math.h": "lang",
    "device.h": "runtime",
    "launch.h": "runtime",
    "compile.h": "driver",
    "ops.h": "ops",
}
# Operators are written in the public language, with no kernel text of their own.
FOREIGN_CODE = re.compile(
    r'\b(asm|import_source|pointer_to|Intrinsic)\b|#include "lang/|[^.:\w ]\s*call\('
)


def folder_of(path: Path) -> str | None:
    """The folder that owns a file, given by its path or as an `#include` spells it."""
    if path.parent.name == "tilewright":
        return PUBLIC_HEADERS.get(path.name)
    return next((part for part in path.parts if part in MAY_INCLUDE), None)


def include_faults(path: Path) -> Iterator[str]:
    owner = folder_of(path)
    if owner is None:
        yield f"{path}: belongs to no folder listed in {Path(__file__).name}"
        return
    for number, line in enumerate((ROOT / path).read_text().splitlines(), 1):
        if owner == "ops" and FOREIGN_CODE.search(line):
            yield f"{path}:{number}: an operator may use only the tile language"
        if match := re.match(r'#include (?:"|<(?=tilewright/))(.*)[">]', line):
            included = folder_of(Path(match[1])) if "/" in match[1] else owner
            if included != owner and included not in MAY_INCLUDE[owner]:
                yield f"{path}:{number}: `{owner}` may not include {match[1]}"


def files(*folders: str, suffixes: tuple[str, ...]) -> list[Path]:
    found = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    return sorted(path.relative_to(ROOT) for path in found if path.suffix in suffixes)


def faults() -> Iterator[str]:
    for path in files("src", "include", "python/bindings", suffixes=(".h", ".cpp")):
        yield from include_faults(path)
    for path in files("src", "include", "python", "tests", suffixes=(".h", ".cpp", ".py")):
        if (lines := len((ROOT / path).read_text().splitlines())) > MAX_LINES:
            yield f"{path}: has {lines} lines; split a file before it passes {MAX_LINES}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
