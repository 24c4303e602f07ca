"""Runs the Python blocks of a page of the manual, in order, on whichever Tilewright is importable.

    python tests/python/manual.py README.md

The blocks of a page share their names and a temporary folder. Each is a file `example.py` of its
own, since a kernel is captured from its source. A page may also have these:

- a block inside an HTML comment, which runs like any other, but which readers do not see;
- `<!-- raises CompileError -->` on the line before a block, which must then raise that;
- a `text` block straight after a Python one. It must be part of what that printed or raised, and
  `...` in it stands for anything.
"""

import contextlib
import io
import os
import re
import sys
import tempfile
import textwrap
import types
from dataclasses import dataclass
from pathlib import Path

FENCED = re.compile(
    r"^(?:<!-- raises (?P<raises>\w+) -->\n)?"
    r" *(?P<fence>`{3,}|~{3,})(?P<language>[^\n]*)\n(?P<code>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Block:
    place: str
    language: str
    code: str
    raises: str | None
    output: "Block | None" = None


def blocks_of(page):
    """A Python block takes the `text` straight after it as its output."""
    text, blocks, end = page.read_text(encoding="utf-8"), [], 0
    for found in FENCED.finditer(text):
        line = text.count("\n", 0, found.start("fence")) + 1
        code = textwrap.dedent(found["code"])
        block = Block(f"{page}:{line}", found["language"], code, found["raises"])
        is_adjacent = blocks and text[end : found.start()].strip() in ("", "-->")
        end = found.end()
        kinds = is_adjacent and (blocks[-1].language, blocks[-1].output, block.language)
        if kinds == ("python", None, "text"):
            blocks[-1].output = block
        else:
            blocks.append(block)
    return blocks


def is_part_of(shown, printed):
    pieces = re.split(r"\s*\.\.\.\s*", shown.rstrip())
    return re.search(".*".join(map(re.escape, pieces)), printed, re.DOTALL) is not None


def execute(block, path, names):
    """Gives what it printed, and then the message of the error that it was meant to raise."""
    path.write_text(block.code, encoding="utf-8")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(block.code, path, "exec"), names)
        except Exception as error:
            if type(error).__name__ != block.raises:
                raise AssertionError(f"{block.place}: this block failed") from error
            print(error)
        else:
            assert not block.raises, f"{block.place}: this block raised no {block.raises}"
    return printed.getvalue().replace(f"{path.parent}{os.sep}", "")


def run_python(page):
    """Gives the number of blocks that ran."""
    blocks = [block for block in blocks_of(page) if block.language == "python"]
    module = sys.modules["example"] = types.ModuleType("example")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as afterwards:
        afterwards.callback(os.chdir, os.getcwd())
        os.chdir(folder)
        for block in blocks:
            path = Path(tempfile.mkdtemp(dir=folder), "example.py")
            printed, shown = execute(block, path, vars(module)), block.output
            if shown and not is_part_of(shown.code, printed):
                raise AssertionError(f"{shown.place}: the block above gave instead:\n{printed}")
    return len(blocks)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    # An installed package must not find the tests' own modules.
    del sys.path[0]
    for name in sys.argv[1:]:
        print(f"{name}: {run_python(Path(name))} blocks of Python ran")
