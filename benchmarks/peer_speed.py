"""Times TileKernels' quantisation, transpose and mHC kernels as a share of the memory limit.

tests/peers checks their results. A case that fails is reported, and a new process takes the rest.
Without a GPU, the cases are only run, on few tokens.
"""

import argparse
import multiprocessing
import statistics
import sys
from pathlib import Path

import torch

import tilewright
from tilewright import targets
from tilewright.autotuner.trial import copies
from tilewright.decorator import JITFunction
from timing import H100_BYTES_PER_MICROSECOND, device_microseconds

PROCESSES = multiprocessing.get_context("spawn")
LARGE_BYTES = 30e6
"""Below this, ten microseconds' worth, a launch's fixed cost hides the kernel."""

launches = []


class WatchedFunction(JITFunction):
    def __call__(self, *args, **kwargs):
        kernel = super().__call__(*args, **kwargs)

        def launch(*arguments):
            results = kernel(*arguments)
            launches.append((self.__name__, kernel, arguments, results))
            return results

        return launch


def load_cases():
    def jit(func=None, **options):
        return WatchedFunction(func, options) if func else lambda f: WatchedFunction(f, options)

    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "peers"))
    tilewright.install_as_tilelang(map_devices=targets.is_on_host())
    vars(sys.modules["tilelang"])["jit"] = jit
    import peer_cases

    return peer_cases


def tensors_in(values):
    values = values if isinstance(values, tuple | list) else [values]
    return [value for value in values if isinstance(value, torch.Tensor)]


def microseconds(kernel, arguments):
    def call(*tensors):
        fresh = iter(tensors)
        kernel(*[next(fresh) if isinstance(x, torch.Tensor) else x for x in arguments])

    return device_microseconds(call, lambda: copies(tensors_in(arguments)))


def measure(case, twice, done):
    """For each of the case's kernels: its name, its bytes, its time and its remarks."""
    launches.clear()
    returned = case()
    pointed_to = returned if isinstance(returned, list) else []
    for factory, kernel, arguments, results in launches:
        if kernel not in done:
            done.add(kernel)
            named = dict(zip(map(repr, kernel.params), arguments, strict=False))
            again = [named[f"the buffer `{name}`"] for name in twice.get(factory, ())]
            moved = sum(x.nbytes for x in tensors_in([*arguments, *again, *pointed_to]))
            moved += sum(x.nbytes for x in tensors_in(results))
            time = float("nan") if targets.is_on_host() else microseconds(kernel, arguments)
            yield factory.removeprefix("get_").strip("_"), moved, time, kernel.remarks


def work(options, finished, pipe):
    module, done = load_cases(), set()
    for name, case in module.cases(options.tokens, options.hidden).items():
        if name.startswith(tuple(options.cases)) and name not in finished:
            pipe.send(name)
            try:
                pipe.send(list(measure(case, module.READ_AND_WRITTEN, done)))
            except tilewright.Error as error:  # Any other may have spoilt the GPU's context.
                pipe.send(str(error)[:600])
    pipe.send(None)


def outcomes(options):
    """Each case's name, with its measurements or the text of its failure."""
    finished = []
    while True:
        ours, theirs = PROCESSES.Pipe()
        worker = PROCESSES.Process(target=work, args=(options, finished, theirs))
        worker.start()
        theirs.close()
        try:
            while name := ours.recv():
                finished.append(name)
                try:
                    outcome = ours.recv() if ours.poll(options.timeout) else None
                except EOFError:
                    outcome = None
                yield name, outcome or "its process died or took too long"
                if outcome is None:
                    break
            else:
                return
        finally:
            worker.kill()
            worker.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=[""], help="names of cases, or their starts")
    parser.add_argument("--tokens", type=int, default=8001)
    parser.add_argument("--hidden", type=int, default=7168)
    parser.add_argument("--timeout", type=float, default=20, help="seconds for one case")
    parser.add_argument("--remarks", action="store_true", help="print the compiler's remarks")
    options = parser.parse_args()

    shares, failures = [], 0
    for name, outcome in outcomes(options):
        if isinstance(outcome, str):
            failures += 1
            print(f"{name:16}FAILED: {outcome}", flush=True)
            continue
        for kernel, moved, time, remarks in outcome:
            share = moved / time / H100_BYTES_PER_MICROSECOND
            shares += [share] * (moved >= LARGE_BYTES)
            figures = f"{moved / 1e6:7.1f} MB {time:7.1f} us  {share:5.3f}"
            print(f"{name:16}{kernel[:36]:37}{figures}{' (small)' * (moved < LARGE_BYTES)}")
            print(
                "".join(f"    {each}\n" for each in remarks if options.remarks), end="", flush=True
            )
    if shares:
        mean = statistics.geometric_mean(shares)
        print(f"{len(shares)} large kernels: geometric mean {mean:.3f}, least {min(shares):.3f}")
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
