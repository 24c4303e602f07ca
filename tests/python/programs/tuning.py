"""Searches on the simulator with made-up times, and prints what it chose and how much it timed."""

import contextlib
import time

import tilewright
import tilewright.language as T
from tilewright.autotuner import devices


class FakeGpu:
    """Its kernels take as long as their `cost` says."""

    name = "a made-up card"
    hangs = faults = False

    def __init__(self):
        self.timed = []

    entered = contextlib.nullcontext

    def wait(self, seconds=None):
        if self.faults:
            raise RuntimeError("an illegal memory access")
        return not self.hangs or seconds is None

    def time(self, run, settings):
        run()
        self.timed.append(getattr(run.func, "config", {}).get("cost", 100.0))
        time.sleep(settings.warmup / 1000)
        return self.timed[-1]


@tilewright.jit(out_idx=-1)
def make_double(n, cost, threads=32, factor=2):
    @T.prim_func
    def double(X: T.Tensor(n), Y: T.Tensor(n)):
        with T.Kernel(1, threads=threads):
            for i in T.Parallel(n):
                Y[i] = X[i] * factor

    return double


if __name__ == "__main__":
    card = FakeGpu()
    devices.find = lambda *_: card
    configs = [{"cost": 3}, {"cost": 1}, {"cost": 2}]
    kernel = tilewright.autotune(configs, warmup=200)(make_double)(64)
    print(kernel.config["cost"], len(card.timed))
