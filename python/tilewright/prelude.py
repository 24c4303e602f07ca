"""`compile_flags`: the headers and macros that they name become source before the kernels.

So they are part of the cache's key, and an edited header is noticed. Other flags are hints.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tilewright.capture.errors import error

_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*(["<])([^">\n]+)[">].*$', re.MULTILINE)
_ONCE = re.compile(r"^[ \t]*#[ \t]*pragma[ \t]+once\b.*$", re.MULTILINE)


def from_flags(flags: str | Iterable[str] | None) -> str:
    options = list(_options(flags))
    folders = [Path(value) for name, value in options if name == "-I"]
    macros = [value.partition("=") for name, value in options if name == "-D"]
    lines = [f"#define {name} {value if equals else 1}" for name, equals, value in macros]
    seen: set[Path] = set()
    if any(name == "-include" for name, _ in options):
        lines.append("#define __builtin_memcpy memcpy")  # nvcc has it, and NVRTC does not.
    for header in (value for name, value in options if name == "-include"):
        if (path := _find(header, [Path(), *folders])) is None:
            raise error(f"`compile_flags` includes {header}, which does not exist")
        lines.append(_expanded(path, folders, seen, ()))
    return "".join(f"{line}\n" for line in lines)


def _options(flags: str | Iterable[str] | None) -> Iterator[tuple[str, str]]:
    """A value follows its flag's name, in the same word or the next."""
    words = iter(shlex.split(flags) if isinstance(flags, str) else flags or ())
    for word in map(str, words):
        if flag := re.fullmatch(r"(-include|-I|-D)[\s=]*(.*)", word):
            if not (value := flag[2] or str(next(words, ""))):
                raise error(f"`compile_flags` has {word} without a value")
            yield flag[1], value


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    return next((path.resolve() for f in folders if (path := f / name).is_file()), None)


def _expanded(path: Path, folders: list[Path], seen: set[Path], chain: tuple[Path, ...]) -> str:
    """The file, with each header that we can find written out. NVRTC looks for the others."""
    if path in seen or path in chain:
        return ""
    try:
        text, once = _ONCE.subn("", path.read_text(errors="replace"))
    except OSError as failure:
        raise error(f"`compile_flags` includes {path}: {failure.strerror}") from None
    if once:
        seen.add(path)

    def include(line: re.Match[str]) -> str:
        found = _find(line[2], [path.parent] * (line[1] == '"') + folders)
        return line[0] if found is None else _expanded(found, folders, seen, (*chain, path))

    return _INCLUDE.sub(include, text)
