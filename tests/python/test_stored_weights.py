"""Weights that the first release stored still give what they gave then.

`weights_1.pt` holds `x`, a pickled weight of each format with its product, and likewise the state
of a layer. It must never be written anew.
"""

from pathlib import Path

import pytest
import torch

from tilewright import ops
from tilewright.nn import Linear


@pytest.fixture
def stored():
    with torch.serialization.safe_globals([ops.PreparedWeight]):
        return torch.load(Path(__file__).parents[1] / "data" / "weights_1.pt")


def test_a_weight_of_each_format(stored):
    assert len(stored["weights"]) == 23
    for weight, product in stored["weights"]:
        y = ops.linear(stored["x"], weight, out_dtype=torch.float32)
        torch.testing.assert_close(y, product, rtol=0, atol=1e-3 * product.abs().max())


def test_a_layer(stored):
    state, product = stored["layer"]
    layer = Linear(256, 16, format="int4", group=32)
    layer.load_state_dict(state)
    torch.testing.assert_close(layer(stored["x"]), product)
