"""Random numbers: each thread draws from a sequence of its own, of Philox 4x32-10."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from tilewright.capture.buffers import Buffer
from tilewright.capture.errors import error
from tilewright.capture.functions import macro
from tilewright.capture.trace import Scope, current
from tilewright.capture.values import Expr, cast
from tilewright.language import loops, storage, threads

__all__ = ["rng_init", "rng_rand", "rng_rand_float"]

# Salmon and others, "Parallel random numbers: as easy as 1, 2, 3".
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10


class _State(NamedTuple):
    place: Buffer
    """The seed, the sequence, and how many numbers of it have been drawn."""
    words: Buffer
    """The four numbers among which the next one is."""


_states: weakref.WeakKeyDictionary[Scope, _State] = weakref.WeakKeyDictionary()


def rng_init(seed: Any, seq: Any = None, off: Any = 0, generator: str = "Philox4_32_10") -> None:
    """Starts `off` numbers into sequence `seq`: by default, the thread's index in the grid."""
    if "Philox4_32_10" not in generator:
        raise error(f"the generator {generator} is not supported", "Philox4_32_10 is")
    if seq is None:
        seq = cast(0, "uint64")
        for dim in (2, 1, 0):
            seq = seq * threads.get_block_extent(dim) + threads.get_block_binding(dim)
        for dim in (2, 1, 0):
            seq = seq * threads.get_thread_extent(dim) + threads.get_thread_binding(dim)
    state = _State(storage.alloc_local(3, "uint64"), storage.alloc_local(4, "uint32"))
    for index, value in enumerate((seed, seq, off)):
        state.place[index] = value
    _states[current().scope] = state
    _refill(*state)


@macro
def _refill(place: Buffer, words: Buffer) -> None:
    for half in loops.unroll(2):
        words[half] = place[2] >> (2 + 32 * half)
        words[2 + half] = place[1] >> (32 * half)
    for round in loops.unroll(_ROUNDS):
        low = cast(words[0], "uint64") * _MULTIPLIERS[0]
        high = cast(words[2], "uint64") * _MULTIPLIERS[1]
        words[0] = (high >> 32) ^ words[1] ^ (place[0] + round * _KEY_STEPS[0])
        words[2] = (low >> 32) ^ words[3] ^ ((place[0] >> 32) + round * _KEY_STEPS[1])
        words[1], words[3] = high, low


@macro
def _draw(place: Buffer, words: Buffer) -> Any:
    turn = place[2] & 3
    word = (
        (words[0] if turn == 0 else words[1]) if turn < 2 else words[2] if turn == 2 else words[3]
    )
    place[2] += 1
    if turn == 3:
        _refill(place, words)
    return word


def rng_rand() -> Any:
    """A `uint32`."""
    scope: Scope | None = current().scope
    while scope is not None and scope not in _states:
        scope = scope.parent
    if scope is None:
        raise error("there is no generator here", "first call `T.rng_init(seed)` in this launch")
    return _draw(*_states[scope])


def rng_rand_float(bit: int = 32, dist: str = "uniform") -> Expr:
    """A `float32` in (0, 1]."""
    if (bit, dist) != (32, "uniform"):
        raise error(f"only uniform numbers of 32 bits are supported, not {dist} ones of {bit}")
    uniform: Expr = cast(rng_rand(), "float32") * 2.0**-32 + 2.0**-33
    return uniform
