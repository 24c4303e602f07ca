"""Device time of one call, measured the same way for our kernels and for their peers."""

import functools
import statistics
import time

import torch

H100_BYTES_PER_MICROSECOND = 3004e3  # Reads plus writes, as a large copy reaches.
ROTATED_BYTES = 200 << 20  # Four times an H100's L2 cache.
MAX_CALLS = 48
REPLAYS, DISCARDED = 11, 2


def rotate(make_inputs, rotated_bytes=ROTATED_BYTES):
    rotation = [make_inputs()]
    calls = 1 + max(1, rotated_bytes // sum(tensor.nbytes for tensor in rotation[0]))
    most = MAX_CALLS * rotated_bytes // ROTATED_BYTES
    return rotation + [make_inputs() for _ in range(min(calls, most) - 1)]


def device_microseconds(call, make_inputs):
    """The median time of `call(*make_inputs())` in a CUDA graph that rotates through its inputs."""
    return rotation_microseconds(call, rotate(make_inputs))


def capture(call, rotation, keep_results=False):
    """Kept results each have memory of their own, which no call finds in the L2 cache."""
    call(*rotation[0])  # Whatever compiles or tunes on first use does so outside the capture.
    torch.cuda.synchronize()
    graph, kept = torch.cuda.CUDAGraph(), []
    with torch.cuda.stream(_capturing_stream()):
        graph.capture_begin()
        for inputs in rotation:
            kept += [call(*inputs)] * keep_results
        graph.capture_end()
    return graph


def rotation_microseconds(call, rotation, keep_results=False, rest=0.1, replays=REPLAYS):
    graph = capture(call, rotation, keep_results)
    time.sleep(rest)  # A busy card lowers its clock; each contender starts on a rested one.
    times = [_replay_milliseconds(graph) for _ in range(replays)]
    return statistics.median(times[DISCARDED:]) * 1e3 / len(rotation)


def isolated_microseconds(call, inputs):
    """Between two events around one call, after a flush of the L2 cache."""
    graph, flushed = (
        capture(call, [inputs]),
        torch.empty(256 << 20, dtype=torch.uint8, device="cuda"),
    )
    times = [_replay_milliseconds(graph, before=flushed.zero_) for _ in range(2 * REPLAYS)]
    return statistics.median(times[DISCARDED:]) * 1e3


@functools.cache
def _capturing_stream():
    return torch.cuda.Stream()


def _replay_milliseconds(graph, before=lambda: None):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    before()
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)
