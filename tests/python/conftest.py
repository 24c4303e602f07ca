"""The `target` fixture, through which every test of a kernel's results runs."""

import os

import pytest
import torch

from tilewright import _core, targets

ARCHITECTURES = ("sm_90a", "sm_80")
HAS_GPU = _core.gpu_count() > 0 and torch.cuda.is_available()


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--full"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("full")])
        items[:] = [item for item in items if not item.get_closest_marker("full")]


def runnable_targets():
    yield from (f"sim:{architecture}" for architecture in ARCHITECTURES)
    yield "cpu"
    if HAS_GPU:
        for architecture in ARCHITECTURES[targets.compute_capability("cuda") != (9, 0) :]:
            yield pytest.param(f"cuda:{architecture}", marks=pytest.mark.gpu)


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, pytestconfig):
    for name in ("TILEWRIGHT_TARGET", "TILEWRIGHT_CHECK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TILEWRIGHT_CACHE", str(pytestconfig.cache.mkdir("cubins")))
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "python"), prepend=os.pathsep)
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def remarks():
    """Those of each program that the test compiles."""
    return []


@pytest.fixture
def programs(monkeypatch, remarks):
    """Each program that the test compiles."""
    compiled, compile = [], _core.compile

    def recording_compile(program, *options):
        code = compile(program, *options)
        compiled.append(program)
        remarks.extend(code.report.remarks)
        return code

    monkeypatch.setattr(_core, "compile", recording_compile)
    return compiled


@pytest.fixture
def build_cubins(programs, monkeypatch):
    """Puts the programs that the test has compiled so far through NVRTC, for an architecture."""

    def build(architecture):
        with monkeypatch.context() as patch:
            patch.delenv("TILEWRIGHT_TARGET", raising=False)
            for program in list(programs):
                code = _core.compile(program, f"cuda:{architecture}", targets.nvrtc_folders())
                assert code.report.binary.startswith(b"\x7fELF")
                programs.pop()

    return build


@pytest.fixture(params=runnable_targets())
def target(request, monkeypatch, build_cubins, remarks):
    """Runs the test on the CPU and on each path of the simulator and of the GPU, with torch's
    default device set.

    What ran on the simulator must then compile with NVRTC too. Target `cpu` may leave a kernel to
    the simulator only in a test that is marked `needs_simulator`.
    """
    monkeypatch.setenv("TILEWRIGHT_TARGET", request.param)
    with torch.device(targets.torch_device(request.param)):
        yield request.param
    if targets.is_simulated(request.param):
        build_cubins(request.param.partition(":")[2])
    elif not request.node.get_closest_marker("needs_simulator"):
        assert [remark for remark in remarks if "runs on the simulator" in remark] == []


@pytest.fixture
def tiling(request, target):
    """Forces that of Hopper's product. Two blocks take all the tiles, in several rounds."""
    if not target.endswith("sm_90a"):
        pytest.skip("only Hopper's kernel has tilings")
    _core.force_schedule((*request.param, 2, -1, 2**30))
    yield request.param
    _core.force_schedule(None)


@pytest.fixture
def sim(monkeypatch):
    """For tests of the front end and of the simulator's checks, which no architecture changes."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", "sim")


@pytest.fixture(params=[each for each in runnable_targets() if not str(each).startswith("sim")])
def hardware(request, monkeypatch):
    """As `target`, for sizes that would take the simulator too long."""
    monkeypatch.setenv("TILEWRIGHT_TARGET", request.param)
    with torch.device(targets.torch_device(request.param)):
        yield request.param
