"""The manual: its code runs, its messages are real, its links lead somewhere, its chart is current.

manual.py says how a page's Python runs. Its blocks of C++, of C and of JavaScript are each joined
into one program, with those that comments hide. The page's own shell commands run the last two.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright
from manual import FENCED, blocks_of, run_python
from runner import COMMAND, ROOT

PAGES = [
    "README.md",
    *sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md")),
    "examples/generate/README.md",
]
PROGRAMS = {"c": "engine.c", "js": "engine.mjs"}

# What is not run, by its page and the start of a shell command or of another block.
EXEMPT = {
    ("README.md", "pip install"): "installs; tools/check-install does so",
    ("docs/architecture.md", "TileLang source --capture"): "a diagram",
    ("docs/bench.md", "tilewright bench builtin --validate"): "every operator at full size; 13 GiB",
    ("docs/benchmarks.md", ""): "needs a GPU, oneDNN or OperatorX's lists",
    ("docs/compatibility.md", ""): "downloads the peers; `make test-peers` does so",
    ("docs/cpp.md", "cmake "): "builds and installs the library; tools/check-install does so",
    ("docs/debugging.md", "target "): "the output depends on the machine",
    ("docs/fuzzer.md", ""): "campaigns of minutes, or on a GPU; ctest runs a slice",
    ("docs/residuals.md", "u = sigmoid"): "a formula",
    ("docs/selection.md", "scores[i, j] ="): "a formula",
    ("examples/generate/README.md", ""): "builds, and downloads a model; see test_generate.py",
}
# The C++ of these pages is quoted from a file.
EXCERPTS = {"docs/gguf.md": "src/ops/gguf/blocks.cpp"}
# These get a process of their own: as a user runs the first, and as the second changes imports.
APART = {"README.md", "docs/tilelang.md"}
# These use a GPU if there is one.
MARKS = dict.fromkeys(["README.md", "docs/tutorial.md"], pytest.mark.gpu)
SLOW_COMMANDS = dict.fromkeys(["docs/ascend.md"], pytest.mark.full)


def commands_in(code):
    """A command goes on to the next line inside quotes, and after a backslash."""
    command = ""
    for line in code.splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:
            continue
        if not line.endswith("\\\n"):
            yield from [command] if words else []
            command = ""
    assert not command, f"this command does not end: {command}"


def pieces_of(page):
    """The language and the text of each shell command, and of each other block."""
    for block in blocks_of(ROOT / page):
        for code in commands_in(block.code) if block.language == "sh" else [block.code]:
            yield block.language, code


def is_exempt(page, code):
    return any(page == where and code.startswith(start) for where, start in EXEMPT)


def code_of(page, wanted):
    return [
        code
        for language, code in pieces_of(page)
        if language == wanted and not is_exempt(page, code)
    ]


def pages_with(language, marks=None, but=()):
    pages = (page for page in PAGES if code_of(page, language) and page not in but)
    return [pytest.param(page, marks=(marks or {}).get(page, ())) for page in pages]


def execute(*words, **options):
    done = subprocess.run(words, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, f"{words}\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_run_or_exempt(page):
    assert not re.search("```|~~~", FENCED.sub("", (ROOT / page).read_text())), "a stray fence"
    commands = "".join(code_of(page, "sh"))
    run = {"python", "sh", "cpp"} | {kind for kind, name in PROGRAMS.items() if name in commands}
    left = [code for language, code in pieces_of(page) if language not in run]
    assert [code for code in left if not is_exempt(page, code)] == []


def test_every_exemption_is_used():
    for page, start in EXEMPT:
        assert any(code.startswith(start) for _, code in pieces_of(page)), (page, start)


@pytest.mark.parametrize("page", pages_with("python", MARKS))
def test_python_runs(page):
    if page in APART:
        return execute(sys.executable, ROOT / "tests/python/manual.py", ROOT / page)
    try:
        run_python(ROOT / page)
    finally:
        tilewright.forbid_compiling(False)


@pytest.mark.parametrize("page", pages_with("sh", SLOW_COMMANDS))
def test_commands_run(page, tmp_path, monkeypatch):
    """On the CPU, since `tilewright bench` refuses a GPU that other tests use."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    for folder in (COMMAND.parent, Path(sys.executable).parent):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    for language, name in PROGRAMS.items():
        (tmp_path / name).write_text("".join(code_of(page, language)))
    for command in code_of(page, "sh"):
        execute("bash", "-c", command, cwd=tmp_path)


def build(page, folder, *flags):
    (folder / "page.cpp").write_text("".join(code_of(page, "cpp")))
    execute("clang++", "-std=c++20", "-I", ROOT / "include", "page.cpp", *flags, cwd=folder)


@pytest.mark.parametrize("page", pages_with("cpp", but=EXCERPTS))
def test_cpp_runs(page, tmp_path):
    build(page, tmp_path, COMMAND.parent / "libtilewright.a", "-lfmt", "-ldl", "-pthread")
    # Only Python finds NVRTC in its wheel.
    execute(tmp_path / "a.out", env=os.environ | {"TILEWRIGHT_TARGET": "cpu"})


@pytest.mark.parametrize("page", EXCERPTS)
def test_excerpts_are_verbatim(page):
    source, quoted = (ROOT / EXCERPTS[page]).read_text(), code_of(page, "cpp")
    assert quoted and all(code in source for code in quoted)


def prose_of(path):
    return FENCED.sub("", path.read_text())


def anchors_of(path):
    headings = re.findall(r"^#+ (.*)", prose_of(path), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    broken, here = [], ROOT / page
    for link in re.findall(r"\]\((?!https://)([^)]*)\)", re.sub("`[^`]*`", "", prose_of(here))):
        name, _, anchor = link.partition("#")
        path = here.parent / name if name else here
        if not path.exists() or (anchor and anchor not in anchors_of(path)):
            broken.append(link)
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/\w+\.md)\)", prose_of(ROOT / "README.md"), re.M)
    assert sorted(listed) == [page for page in PAGES if page.startswith("docs/")]


def test_the_chart_shows_the_readmes_figures():
    chart = runpy.run_path(str(ROOT / "tools/chart.py"))
    drawn = chart["draw"]((ROOT / "README.md").read_text())
    assert chart["CHART"].read_text() == drawn, "run tools/chart.py"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("<!--\n```python\n1 / 0\n```\n-->", ":2: this block failed"),
        ("<!-- raises KeyError -->\n```python\n1 / 0\n```", "this block failed"),
        ("<!-- raises KeyError -->\n```python\npass\n```", "raised no KeyError"),
        ("```python\nprint('a b c')\n```\n```text\nc ... a\n```", ":4: the block above gave"),
    ],
)
def test_a_wrong_page_fails(tmp_path, content, complaint):
    (tmp_path / "page.md").write_text(content)
    with pytest.raises(AssertionError, match=complaint):
        run_python(tmp_path / "page.md")
