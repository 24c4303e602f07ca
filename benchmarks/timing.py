"""Device time of one call, measured the same way for our kernels and for their peers."""

import statistics
import time

import torch

H100_BYTES_PER_MICROSECOND = 3004e3  # Reads plus writes, as a large copy reaches.
ROTATED_BYTES = 200 << 20  # Four times an H100's L2 cache.
MAX_CALLS = 48
REPLAYS, DISCARDED = 11, 2


def device_microseconds(call, make_inputs):
    """The median time of `call(*make_inputs())` in a CUDA graph that rotates through its inputs."""
    rotation = [make_inputs()]
    calls = 1 + max(1, ROTATED_BYTES // sum(tensor.nbytes for tensor in rotation[0]))
    rotation += [make_inputs() for _ in range(min(calls, MAX_CALLS) - 1)]

    call(*rotation[0])  # Whatever compiles or tunes on first use does so outside the capture.
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for inputs in rotation:
            call(*inputs)

    time.sleep(0.1)  # A busy card lowers its clock; each contender starts on a rested one.
    replays = [_replay_milliseconds(graph) for _ in range(REPLAYS)]
    return statistics.median(replays[DISCARDED:]) * 1e3 / len(rotation)


def _replay_milliseconds(graph):
    before, after = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before.record()
    graph.replay()
    after.record()
    after.synchronize()
    return before.elapsed_time(after)
