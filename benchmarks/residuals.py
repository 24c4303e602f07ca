"""The suites of `operators.py` for hyper-connections and engrams.

The memory limit counts each argument and each result once.
"""

import functools
import itertools

import torch

import streams as exact
from tilewright import ops
from timing import H100_BYTES_PER_MICROSECOND, rotate, rotation_microseconds

STREAMS, TOKENS, WIDTHS = 4, 4096, (4096, 7168)


def against_memory(operator, make_inputs):
    rotation = rotate(make_inputs)
    moved = sum(x.nbytes for x in (*rotation[0], *exact.as_tuple(operator(*rotation[0]))))
    taken = rotation_microseconds(operator, rotation, keep_results=True)
    return taken, {"the memory limit": moved / H100_BYTES_PER_MICROSECOND / taken}


def forward(operator, reference, make, by_token, bits, counts=(TOKENS,)):
    """The first `by_token` inputs have a row for each token."""
    for tokens, width in itertools.product(counts, WIDTHS):
        make_inputs = functools.partial(make, tokens, STREAMS, width)
        inputs = make_inputs()
        rows = torch.cat([torch.tensor([0, tokens - 1]), torch.randint(tokens, (14,))])
        some = [x[rows] for x in inputs[:by_token]] + list(inputs[by_token:])
        results = tuple(x[rows] for x in exact.as_tuple(operator(*inputs)))
        exact.assert_near(results, reference(*[x.double() for x in some]), bits)
        yield (tokens, width), *against_memory(operator, make_inputs)


def mhc_pre():
    return forward(ops.mhc_pre, exact.mhc_pre, exact.pre_inputs, 1, 14)


def mhc_pre_few():
    """Both sides of the change from two passes to one."""
    return forward(ops.mhc_pre, exact.mhc_pre, exact.pre_inputs, 1, 14, (1, 64, 255, 256, 1024))


def mhc_post():
    return forward(ops.mhc_post, exact.mhc_post, exact.post_inputs, 4, 20)


def engram_gate():
    return forward(ops.engram_gate, exact.engram_gate, exact.gate_inputs, 3, 18)


SUITES = [mhc_pre, mhc_pre_few, mhc_post, engram_gate]
