"""The disk cache, shared by real processes that race, die and meet bad folders."""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import tilewright
import tilewright.language as T

PROGRAM = Path(__file__).parent / "programs" / "cache_user.py"

# Permissions do not bind root, so it gives up its capabilities. Unlike becoming another user, that
# leaves it able to read the installation.
OBEY_PERMISSIONS = """
import ctypes, os
header, capabilities = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
assert ctypes.CDLL(None).capset(header, capabilities) == 0
try:
    open(os.environ["TILEWRIGHT_CACHE"] + "/probe", "w")
    sys.exit("the folder can still be written")
except PermissionError:
    pass
"""

# Python ignores the signal by default, which a C++ program does not.
LIMIT_FILES = """
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_FSIZE, ({0}, {0}))
"""


@pytest.fixture
def folder(monkeypatch):
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setenv("TILEWRIGHT_CACHE", name)
        yield Path(name)


def start(*values):
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, PROGRAM, *map(str, values)], text=True, **pipes)


def release(*users, setup=""):
    for user in users:
        assert user.stdout.readline() == "ready\n"
    for user in users:
        user.stdin.write(setup)
        user.stdin.close()


def finish(user):
    """For each kernel `hit` or `miss`, and the hashes of the cubins."""
    with user:
        assert user.wait(timeout=60) == 0
        words = user.stdout.read().split()
    return words[::2], words[1::2]


def use(*values, setup=""):
    release(user := start(*values), setup=setup)
    return finish(user)


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.0005)


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def sizes(folder, pattern="*.entry"):
    return [path.stat().st_size for path in folder.glob(pattern)]


def test_eight_processes_that_start_cold_compile_each_kernel_once(folder):
    orders = [(1, 2, 3), (3, 1, 2)] * 4
    release(*(users := [start(*order) for order in orders]))
    results = [list(zip(o, *finish(u), strict=True)) for o, u in zip(orders, users, strict=True)]
    seen = [result for each in results for result in each]
    assert sorted(value for value, outcome, _ in seen if outcome == "miss") == [1, 2, 3]
    assert len({(value, cubin) for value, _, cubin in seen}) == 3
    assert (len(sizes(folder)), sizes(folder, "*.draft")) == (6, [])


def test_a_writer_that_dies_holding_its_lock_blocks_nobody(folder):
    with start(1) as writer:
        waiter = start(1)
        release(writer)
        wait_until(lambda: any(folder.glob("*.entry")) and any(folder.glob("*.draft")))
        writer.send_signal(signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, writer.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            # It may have stopped just before it took the lock, or after it gave it up.
            holds_lock = any(map(is_locked, folder.glob("*.draft")))
            release(waiter)
            if holds_lock:
                with pytest.raises(subprocess.TimeoutExpired):
                    waiter.wait(timeout=0.3)
        finally:
            writer.kill()
    assert finish(waiter)[1] == use(1)[1]
    assert sizes(folder, "*.draft") == []


@pytest.mark.parametrize("steps", [3, pytest.param(30, marks=pytest.mark.full)])
def test_a_writer_may_be_killed_at_any_moment(folder, steps):
    release(user := start(1, 2))
    began = time.monotonic()
    _, expected = finish(user)
    duration = time.monotonic() - began
    for step in range(steps):
        for path in folder.glob("*.entry"):
            path.unlink()
        with start(1, 2) as writer:
            release(writer)
            time.sleep(duration * (step + 0.5) / steps)
            writer.kill()
        assert use(1, 2)[1] == expected
    assert use(1, 2) == (["hit", "hit"], expected)


def test_damaged_entries_are_made_again(folder):
    _, expected = use(1, 2, 3)
    paths = sorted(folder.glob("*.entry"))
    good = [path.read_bytes() for path in paths]
    flipped = good[3][:-9] + bytes([good[3][-9] ^ 1]) + good[3][-8:]
    damaged = b"", good[1][:-1], good[2] + b"\n", flipped, bytes(len(good[4])), good[0]
    for path, content in zip(paths, damaged, strict=True):
        path.write_bytes(content)
    assert use(1, 2, 3) == (["miss"] * 3, expected)
    assert use(1, 2, 3) == (["hit"] * 3, expected)
    assert not {path.read_bytes() for path in paths} & set(damaged[:-1])


def test_a_read_only_folder_serves_what_it_has(folder):
    use(1)
    before = sorted(folder.iterdir())
    for path in [*before, folder]:
        path.chmod(0o555)
    assert use(1, 2, 2, setup=OBEY_PERMISSIONS)[0] == ["hit", "miss", "miss"]
    assert sorted(folder.iterdir()) == before


@pytest.mark.parametrize("most_bytes", [0, 3000])
def test_a_limit_on_file_sizes_costs_only_time(folder, most_bytes):
    outcomes, cubins = use(1, 1, setup=LIMIT_FILES.format(most_bytes))
    assert outcomes == ["miss", "miss"] and sizes(folder, "*.draft") == []
    assert use(1, 1) == (["miss", "hit"], cubins)


def test_processes_together_stay_within_the_size_limit(folder, monkeypatch):
    use(0)
    limit_kib = 3 * sum(sizes(folder)) // 1024
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", f"{limit_kib}K")
    release(*(users := [start(*range(first, first + 4)) for first in (1, 3, 5)]))
    assert all(len(finish(user)[0]) == 4 for user in users)
    assert 0 < sum(sizes(folder)) <= limit_kib * 1024


def is_cached(value=1, dtype="float32", target="cuda:sm_80", **options):
    @T.macro
    def scale(x):
        return x * value

    @T.prim_func
    def kernel(X: T.Tensor(4, dtype)):
        with T.Kernel(1, threads=1):
            X[0] = T.exp(scale(X[1]))

    return tilewright.compile(kernel, target=target, **options).report.cached


def test_whatever_changes_the_code_makes_a_new_entry(folder):
    changes = [
        {},
        {"value": 1.0000001},
        {"value": 0.0},
        {"value": -0.0},
        {"dtype": "float16"},
        {"target": "cuda:sm_86"},
        {"pass_configs": {"tl.enable_fast_math": True}},
    ]
    assert not any(is_cached(**change) for change in changes)
    assert all(is_cached(**change) for change in reversed(changes))


def test_a_cache_that_is_moved_or_deleted_goes_on_working(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(folder / "here"))
    assert not is_cached()
    os.rename(folder / "here", folder / "there")
    assert not is_cached() and is_cached()
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(folder / "there"))
    assert is_cached()


def test_the_size_limit_is_zero_or_has_a_unit(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", "0")
    assert not is_cached() and not any(folder.iterdir())
    for text in ("500", "-1G", "1.5G", "big"):
        monkeypatch.setenv("TILEWRIGHT_CACHE_SIZE", text)
        with pytest.raises(tilewright.Error, match="TILEWRIGHT_CACHE_SIZE must be a size"):
            is_cached()
