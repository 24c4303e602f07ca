"""Times the examples on a GPU, each as a ratio to its peer in the same run. Above 1 is faster.

Every result is checked before it is timed. Kernels run in a child process, which is replaced if one
of them fails or hangs.
"""

import argparse
import contextlib
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from speed_cases import CASES
from timing import device_microseconds

PROCESSES = multiprocessing.get_context("fork")  # This process never touches the GPU.


def compile_all(jobs):
    """Fills the disk cache, on every core. A failure is reported when its turn comes."""

    def compile_one(job):
        with contextlib.suppress(Exception):
            job[0].kernel(**job[1])

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_one, jobs))


def measure(case, tile, peers):
    kernel, inputs = case.kernel(**tile), case.make_inputs()
    case.check(kernel(*inputs), *inputs)
    if case.name not in peers:
        peers[case.name] = case.peer_microseconds()
    ours, peer = device_microseconds(kernel, case.make_inputs), peers[case.name]
    flops, traffic = case.flops / ours / 1e6, case.bytes / ours / 1e3
    rate = f"{flops:5.0f} TFLOP/s" if case.flops else f"{traffic:5.0f} GB/s   "
    summary = f"{ours:8.1f} us {rate}  {peer / ours:5.3f} of {case.peer} ({peer:.1f} us)"
    return "\n    ".join([summary, *kernel.remarks])


def work(jobs, pipe):
    peers = {}
    torch.manual_seed(0)
    for case, tile in jobs:
        try:
            pipe.send((True, measure(case, tile, peers)))
        except Exception as error:
            pipe.send((False, f"FAILED: {type(error).__name__}: {str(error)[:600]}"))
            return  # A fault on the device spoils every later call of this process.


def run_until_failure(jobs, seconds):
    """Takes jobs off the list and prints their results. Returns whether all of them succeeded."""
    ours, theirs = PROCESSES.Pipe()
    worker = PROCESSES.Process(target=work, args=(jobs, theirs))
    worker.start()
    theirs.close()
    ok = True
    while jobs and ok:
        case, tile = jobs.pop(0)
        try:
            ok, text = ours.recv() if ours.poll(seconds) else (False, "FAILED: took too long")
        except EOFError:
            ok, text = False, "FAILED: the process died"
        print(f"{case.name:17}{'x'.join(map(str, tile.values())):18}{text}", flush=True)
    worker.kill()
    worker.join()
    return ok


def parse_tile(text):
    return {name: int(value) for name, value in (pair.split("=") for pair in text.split(","))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ", ".join(case.name for case in CASES)
    parser.add_argument("cases", nargs="*", default=[""], help=f"names, or their starts: {names}")
    parser.add_argument("--all-tiles", action="store_true", help="time each listed configuration")
    parser.add_argument(
        "--tile",
        action="append",
        type=parse_tile,
        metavar="NAME=N,...",
        help="time the default configuration with these changes; may be repeated",
    )
    parser.add_argument("--timeout", type=float, default=25, help="seconds for one kernel")
    args = parser.parse_args()

    jobs = []
    for case in (case for case in CASES if case.name.startswith(tuple(args.cases))):
        changed = [case.tiles[0] | changes for changes in args.tile or []]
        jobs += [(case, tile) for tile in changed or case.tiles[: None if args.all_tiles else 1]]
    if not jobs:
        parser.error(f"the cases are {names}")

    compiler = PROCESSES.Process(target=compile_all, args=(jobs,))
    compiler.start()
    compiler.join(2 * args.timeout)
    compiler.kill()
    failures = 0
    while jobs:
        failures += not run_until_failure(jobs, args.timeout)
    return min(failures, 1)


if __name__ == "__main__":
    sys.exit(main())
