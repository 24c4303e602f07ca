"""Signals reach Python while the simulator runs."""

import os
import signal
import threading

import pytest
import torch

import tilewright
import tilewright.language as T


@T.prim_func
def count(Limit: T.Tensor((1,), T.int64), Count: T.Tensor((1,), T.int64)):
    with T.Kernel(1, threads=1):
        Count[0] = 0
        while Count[0] < Limit[0]:
            Count[0] += 1


def test_ctrl_c_ends_a_simulation_and_the_kernel_still_works():
    kernel = tilewright.compile(count, target="sim")
    counted = torch.zeros(1, dtype=torch.int64)

    def interrupt_once_it_runs():
        while counted.item() == 0:
            os.sched_yield()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    # A process that a shell has started in the background ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt_once_it_runs, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            kernel(torch.tensor([2**62]), counted)
    finally:
        signal.signal(signal.SIGINT, before)
    kernel(torch.tensor([5]), counted)
    assert counted.item() == 5
