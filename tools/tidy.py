"""Runs clang-tidy on the sources of a build folder, skipping those that passed as they are now."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CHECKED = [ROOT / folder for folder in ("src", "python", "examples", "tests")]
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "tilewright-dev/tidy"


def fingerprint(entry: dict[str, str], settings: bytes) -> str:
    """Covers every header and comment that the file sees, but not where the checkout lies."""
    command = shlex.split(entry["command"])
    command = [*command[: command.index("-o")], "-E", "-C", "-P", entry["file"]]
    text = subprocess.check_output(command, cwd=entry["directory"])
    return hashlib.sha256(settings + text.replace(bytes(ROOT), b"")).hexdigest()


def passes(entry: dict[str, str], build: Path, settings: bytes) -> bool:
    mark = PASSED / fingerprint(entry, settings)
    if mark.exists():
        return True
    command = ["clang-tidy", "--quiet", "-p", str(build), entry["file"]]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        print(result.stdout or result.stderr, flush=True)
        return False
    mark.touch()
    return True


def main(build: Path) -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output(["clang-tidy", "--version"]).split(b"Default target")[0]
    settings = version + (ROOT / ".clang-tidy").read_bytes()
    entries = [
        entry
        for entry in json.loads((build / "compile_commands.json").read_text())
        if any(Path(entry["file"]).is_relative_to(folder) for folder in CHECKED)
    ]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return int(not all(list(pool.map(lambda e: passes(e, build, settings), entries))))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
