"""The quantised `Linear` of torch, and swapping a model's layers."""

import copy
import io
import pickle

import pytest
import torch

from attending import relative_error
from harness import compiling_forbidden, fails
from models import SMALL_MODEL, perplexity
from tilewright import ArgumentError, ops
from tilewright.nn import Linear, swap_linears

ERRORS = {"fp8_block": 0.05, "fp8_row": 0.05, "int8": 0.02, "int4": 0.1, "mxfp4": 0.15}


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(160, 96), torch.nn.GELU(), torch.nn.Linear(96, 24))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [("fp8_block", torch.float32), ("int4", torch.float32), ("int4", torch.float16)],
)
def test_it_stands_for_a_float_layer(target, format, dtype):
    layer, x = torch.nn.Linear(200, 48, dtype=dtype), torch.randn(2, 3, 200, dtype=dtype)
    y = Linear.from_float(layer, format)(x)
    assert y.dtype == dtype and y.shape == (2, 3, 48)
    assert relative_error(y, layer(x).detach().double()) < ERRORS[format]


@pytest.mark.parametrize("format", ERRORS)
def test_casts_leave_the_weight_alone(format):
    layer, x = Linear(128, 32, bias=False, format=format), torch.randn(4, 128).bfloat16()
    before = layer(x)
    assert torch.equal(copy.deepcopy(layer).half().float().to("cpu", torch.bfloat16)(x), before)
    assert torch.equal(copy.deepcopy(layer).type(torch.float16)(x), before)
    assert layer.half().weight.dtype == layer(x.half()).dtype == torch.float16
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(layer(x.float()), before)


def test_an_error_is_at_the_line_that_called_the_model():
    model = torch.nn.Sequential(Linear(128, 32))
    with fails("128", ArgumentError):
        model(torch.randn(4, 100))  # <-


def test_it_loads_its_own_state_or_a_float_one():
    floats, x = mlp(), torch.randn(5, 160)
    swapped, saved = copy.deepcopy(floats), io.BytesIO()
    assert swap_linears(swapped, "int4", group=32) == ["0", "2"]
    torch.save(swapped.state_dict(), saved)
    saved.seek(0)
    for state in (torch.load(saved), floats.state_dict()):
        other = mlp()
        swap_linears(other, "int4", group=32)
        other.load_state_dict(state)
        assert torch.equal(other(x), swapped(x))
    assert bytes(swapped[0].tag).strip() == b"1 int4 160 bfloat16"
    with pytest.raises(ArgumentError, match=r"1 int4 160 .* this layer's is .*1 mxfp4 160"):
        Linear(160, 96, format="mxfp4").load_state_dict(swapped[0].state_dict())


@pytest.mark.parametrize("format", ["fp8_block", "int4", "mxfp4"])
def test_an_empty_layer_takes_any_state_of_its_format(format):
    floats, x = torch.nn.Linear(128, 32, dtype=torch.float16), torch.randn(2, 128).half()
    made = pickle.loads(pickle.dumps(Linear.from_float(floats, format)))
    for state in (made.state_dict(), floats.state_dict()):
        empty = torch.nn.utils.skip_init(Linear, 128, 32, format=format)
        empty.load_state_dict(state)
        assert torch.equal(empty(x), made(x))
    with pytest.raises(AttributeError, match="has no float weight"):
        made.weight.data = floats.weight


def test_it_compiles_in_one_graph():
    model, x = mlp(), torch.randn(5, 160)
    swap_linears(model)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


def test_it_can_be_compiled_ahead():
    layer = Linear(384, 40, format="int8")
    ops.precompile(lambda: layer(torch.zeros(1, 384)))
    with compiling_forbidden():
        assert layer(torch.ones(77, 384)).isfinite().all()


def test_which_layers_are_swapped():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(32, 32) for name in ("a", "hooked", "head")})
    model.update({"again": model.a, "table": torch.nn.Embedding(32, 32), "left": mlp()})
    model.head.weight = model.table.weight
    model.hooked.register_forward_hook(lambda *arguments: None)
    with fails("no module's name matches 'right'", ArgumentError):
        swap_linears(model, skip=["right"])  # <-
    with fails('but is "fp9"', ArgumentError):
        swap_linears(model, "fp9")  # <-
    with fails("use `Linear.from_float`", ArgumentError):
        swap_linears(model.a)  # <-
    assert swap_linears(model, skip="l*") == ["a", "again"]
    assert isinstance(model.a, Linear) and model.a is model.again


def test_torchs_fused_transformer_leaves_the_weight_alone():
    model = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True).eval()
    x = torch.randn(2, 5, 64)
    with torch.no_grad():
        expected = model(x)
        assert swap_linears(model) == ["linear1", "linear2"]
        assert relative_error(model(x), expected.double()) < 0.02
    with pytest.raises(ArgumentError, match="has no float weight"):
        torch.nn.functional.linear(x, model.linear1.weight)


@pytest.mark.full
def test_a_real_models_perplexity():
    before = perplexity(SMALL_MODEL)
    assert perplexity(SMALL_MODEL, "fp8_block") < 1.03 * before
    assert perplexity(SMALL_MODEL, "int4", 32) < 1.25 * before
