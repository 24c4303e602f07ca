"""Runs TileKernels unchanged, on the GPU if there is one, and counts its launch sites by outcome.

This folder needs its own process: it makes `tilelang` mean us, and may map torch's devices.
"""

import sys

import pytest
import torch

import sites
import tilewright
from tilewright import targets
from tilewright.decorator import JITFunction

touched = []
"""The sites that this test has built or launched, and for each, whether it launched."""
builds = {}
"""For each site, its factory and the first arguments that it was given."""


class WatchedFunction(JITFunction):
    def __call__(self, *args, **kwargs):
        (site,) = sites.in_code(self.func.__code__)
        touched.append((site, False))
        builds.setdefault(site, (self.__module__, self.__name__, args, kwargs))
        kernel = super().__call__(*args, **kwargs)
        if any("runs on the simulator" in remark for remark in kernel.remarks):
            assert self.__name__ == "get_get_fused_mapping_kernel", "only it has a grid barrier"

        def launch(*arguments):
            touched.append((site, True))
            return kernel(*arguments)

        return launch


def watched_jit(func=None, **options):
    return WatchedFunction(func, options) if func else lambda func: WatchedFunction(func, options)


sites.make_importable()
tilewright.install_as_tilelang(map_devices=targets.is_on_host())
vars(sys.modules["tilelang"])["jit"] = watched_jit
# Some references ask for it, which on a GPU would take longer than all the tests.
torch.compile = lambda function: function


@pytest.fixture(autouse=True)
def _counted(request):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    touched.clear()
    yield
    request.node.user_properties.extend(touched)


def pytest_terminal_summary(terminalreporter):
    """A site is right if a test that launched it passed, and no test failed just after it."""
    reports = [report for group in terminalreporter.stats.values() for report in group]
    reports = [report for report in reports if isinstance(report, pytest.TestReport)]
    passed = {report.nodeid for report in reports if report.when == "call" and report.passed}
    right, wrong = set(), {}
    for report in reports:
        if report.when == "teardown" and report.nodeid in passed:
            right |= {site for site, launched in report.user_properties if launched}
        elif report.when == "teardown" and report.user_properties:
            wrong[report.user_properties[-1][0]] = report.nodeid

    every = sites.in_package("tile_kernels")
    terminalreporter.section(f"TileKernels on {targets.default()}")
    for site, test in wrong.items():
        terminalreporter.line(f"wrong: {site}, in {test}")
    others = [site for site in every if site not in right and site not in wrong]
    if len(others) < len(right):
        for site in others:
            terminalreporter.line(f"not run: {site}")
    count = len(right - wrong.keys())
    terminalreporter.line(
        f"{count} of {len(every)} sites are right, {len(wrong)} wrong, {len(others)} not run"
    )
