"""What the Python tests and those of the peers share."""

import os

import torch


def pytest_runtest_logfinish():
    """A fault on the GPU spoils its process, so a worker leaves and xdist starts another."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)
