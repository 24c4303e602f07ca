"""`linear` of GGUF's blocks, against the decoders of the `gguf` package."""

import pickle

import numpy as np
import pytest
import torch

from gguf_weights import FORMATS, assert_product, decoded, random_blocks
from harness import compiling_forbidden
from tilewright import ArgumentError, ops

F32 = torch.float32
full = pytest.mark.full
QUICK = ("q4_0", "q6_k")


def prepare(name, rows, columns):
    given = random_blocks(name, rows, columns)
    return ops.prepare_weight(given, f"gguf_{name}"), decoded(name, given)


@pytest.mark.parametrize("name", FORMATS)
def test_each_weight_is_decoded_as_gguf_does(target, name, request):
    """A row of 127 and zeros is quantised exactly, and picks one column."""
    if name not in QUICK and target.endswith("sm_80") and not request.config.getoption("--full"):
        pytest.skip("both GPU paths run the same code")
    columns = max(FORMATS[name][0], 64)
    weight, exact = prepare(name, 5, columns)
    picked = ops.linear(127 * torch.eye(columns), weight, out_dtype=F32).T.double() / 127
    assert ((picked - exact).abs() <= 2**-22 * exact.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=full) for x in FORMATS]
)
def test_any_number_of_rows_and_tokens(target, name):
    weight, exact = prepare(name, 37, 17 * FORMATS[name][0])
    assert weight.shape == exact.shape
    for tokens in (0, 1, 3, 35):
        x = torch.randn(tokens, exact.shape[1]) * torch.rand(exact.shape[1]) ** 4
        assert_product(ops.linear(x, weight, out_dtype=F32), x, exact, name)


def test_a_tokens_result_does_not_depend_on_the_batch(target):
    weight, x = prepare("q4_0", 37, 544)[0], torch.randn(35, 544)
    together = ops.linear(x, weight, out_dtype=F32)
    assert torch.equal(ops.linear(x[7:8], weight, out_dtype=F32), together[7:8])


def test_bias_activation_strides_and_types(target):
    given = random_blocks("q4_0", 40, 128)[::2, 18:]
    weight = ops.prepare_weight(given, "gguf_q4_0")
    x, bias = torch.randn(2, 3, 200).half()[..., 1:97], torch.randn(20)
    plain = ops.linear(x.float(), weight, out_dtype=F32)
    assert_product(plain.flatten(0, 1), x.flatten(0, 1), decoded("q4_0", given))
    assert torch.equal(ops.linear(x, weight, bias, activation="relu"), (plain + bias).relu().half())


def test_zeros_and_what_is_not_finite_stay_in_their_rows(target):
    weight, x = prepare("q4_0", 16, 64)[0], torch.randn(4, 64)
    x[0], x[1, 5], x[2, 40] = 0, torch.nan, torch.inf
    y = ops.linear(x, weight, out_dtype=F32)
    assert not y[0].any() and y[1:3].isnan().all() and y[3].isfinite().all()


def test_every_exponent_of_mxfp4(target):
    given = torch.full((256, 17), 0x11, dtype=torch.uint8)
    given[:, 0] = torch.arange(256)
    x = torch.eye(32)[:1] * 127 / 128
    y = ops.linear(x, ops.prepare_weight(given, "gguf_mxfp4"), out_dtype=F32)
    assert torch.equal(y[0], (2.0 ** (torch.arange(256).double() - 135) * 127).float())


def test_an_invalid_code_of_i2_s_gives_nan(target):
    codes, scale = random_blocks("i2_s", 20, 128)
    codes[17, 9] = 0b00110000
    weight = ops.prepare_weight((codes, scale), "gguf_i2_s")
    assert ops.linear(torch.ones(1, 128), weight).isnan().all()


@pytest.mark.parametrize(("rows", "columns"), [(0, 64), (3, 0)])
def test_an_empty_weight(target, rows, columns):
    given = torch.zeros(rows, columns // 32 * 18, dtype=torch.uint8)
    y = ops.linear(torch.ones(2, columns), ops.prepare_weight(given, "gguf_q4_0"))
    assert y.shape == (2, rows) and not y.any()


@pytest.mark.parametrize("name", ["q4_0", "q4_k", "i2_s"])
def test_a_prepared_weight_is_stored_and_read_back(sim, name):
    weight, x = prepare(name, 19, 256)[0], torch.randn(1, 256)
    assert torch.equal(ops.linear(x, pickle.loads(pickle.dumps(weight))), ops.linear(x, weight))


def test_the_stored_layout_stays(sim):
    given = torch.arange(72, dtype=torch.uint8).view(2, 36)
    state = ops.prepare_weight(given, "gguf_q4_0").state_dict()
    words = state["codes"].view(torch.uint8).view(2, 4, 16, 4)
    spares = state["scales"].view(torch.uint8).view(2, 16, 2)
    blocks = torch.cat([spares, words.transpose(1, 2).flatten(2)], 2).transpose(0, 1).flatten(1)
    assert (state["version"], state["columns"]) == (1, 64)
    assert torch.equal(blocks[:2], given) and not blocks[2:].any()


def test_numpy_arrays_that_are_read_only(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TARGET", "cpu")
    given, x = random_blocks("q4_0", 16, 64), torch.randn(1, 64)
    mapped = np.frombuffer(given.numpy().tobytes(), np.uint8).reshape(16, -1)
    y = ops.linear(x.numpy(), ops.prepare_weight(mapped, "gguf_q4_0"), out_dtype="float32")
    assert_product(torch.from_numpy(y), x, decoded("q4_0", given))


def test_after_precompile_nothing_compiles(target):
    weight = prepare("q4_0", 16, 64)[0]
    assert ops.precompile(weight) == []
    with compiling_forbidden():
        for tokens in (1, 2, 3, 8, 9, 70):
            assert ops.linear(torch.ones(tokens, 64).bfloat16(), weight).shape == (tokens, 16)


def test_bad_arguments_are_named(sim):
    given, x = random_blocks("q4_k", 4, 256), torch.ones(1, 256)
    weight = ops.prepare_weight(given, "gguf_q4_k")
    state = weight.state_dict()
    for call, message in [
        (lambda: ops.prepare_weight(given[:, 1:], "gguf_q4_k"), "blocks of 144 bytes, .* of 143"),
        (lambda: ops.prepare_weight(given.flatten(), "gguf_q4_k"), "N rows of GGUF blocks"),
        (lambda: ops.prepare_weight(given.float(), "gguf_q4_k"), "rows of uint8"),
        (lambda: ops.prepare_weight(given, "gguf_q4k"), '"gguf_q4_k"'),
        (lambda: ops.prepare_weight((given, x), "gguf_q4_k"), "bytes alone"),
        (lambda: ops.prepare_weight(given[:, :32], "gguf_i2_s"), "its bytes and its scale"),
        (lambda: ops.prepare_weight(given, "gguf_q4_k", group=32), "`group`"),
        (lambda: ops.linear(x[:, :128], weight), "the weight's K"),
        (lambda: ops.linear(x, weight, x_format="int8"), "takes floats"),
        (lambda: ops.grouped_linear(x, weight, torch.ones(1).int()), "only `linear`"),
        (lambda: type(weight).from_state_dict(state | {"columns": 512}), "`weight.codes`"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            call()
