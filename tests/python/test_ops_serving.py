"""The operators under torch.compile, autograd and CUDA graphs, and compiled ahead."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import references as ref
import tilewright
from formats import FORMATS, checkpoint
from harness import assert_equal
from tilewright import ops


@pytest.fixture
def forbid():
    yield tilewright.forbid_compiling
    tilewright.forbid_compiling(False)


def make_layer():
    """Uses every operator that has no gradient, and both norms."""
    up, w = ops.prepare_weight(ref.varied(512, 128), "fp8_block"), torch.randn(128)
    down, last = ops.prepare_weight(ref.varied(128, 256), "fp8_block"), ref.varied(128, 64)

    def layer(x):
        hidden = ops.linear(ops.rms_norm_quantize(x, w), up)
        x = ops.layer_norm(ops.linear(ops.swiglu_quantize(hidden, limit=10.0), down), w, w)
        x = ops.quantize_in_place(ops.rms_norm(x + 1, w), "e2m1")
        codes, scales = ops.quantize(ops.linear(x, up), "int8")
        return ops.matmul(x, last, activation="silu", out_dtype=torch.float32), codes, scales

    return layer


def make_experts():
    """The whole layer in FP8, and its steps with 4 bits."""
    router, bias = ops.prepare_weight(ref.varied(6, 128), "ternary"), torch.randn(6)
    gate_up, down = (
        ops.prepare_weight(torch.randn(6, n, k), "fp8_block") for n, k in [(128, 128), (128, 64)]
    )
    narrow, codes = ops.prepare_weight(torch.randn(4, 64, 128), "nvfp4"), torch.ones(128, 8).char()

    def layer(x):
        logits = ops.linear(x, router, out_dtype=torch.float32)
        weights, experts = ops.route(logits, 3, "sigmoid", bias=bias)
        rows, counts, places = ops.permute(x, experts, 4, first_expert=2)
        results = ops.grouped_linear(rows, narrow, counts, x_format="nvfp4")
        sums = ops.matmul(x.char()[:, :64], codes, in_dtype="int4")
        return ops.moe(x, gate_up, down, weights, experts), ops.combine(results, places), sums

    return layer


def make_attention():
    """Each row is a sequence that decodes, and then all are one."""
    pages, sinks = torch.randn(2, 3, 16, 1, 64).to(ref.E4M3).unbind(), torch.randn(2)

    def layer(x):
        q, table = x.view(-1, 1, 2, 64), x[:, :4].abs().clamp(max=2).int()
        lengths = x[:, 4].abs().clamp(max=64).int()
        decoded = ops.attention(
            q, *pages, key_lengths=lengths, page_table=table, out_dtype=torch.float32
        )
        rows = q.transpose(0, 1)
        return decoded, *ops.attention(rows, rows, rows, causal=True, sinks=sinks, return_lse=True)

    return layer


def make_latent_attention():
    """Each row is a sequence that decodes, and then all are the queries of one."""
    pool = torch.randn(3, 16, 128).bfloat16()

    def layer(x):
        q, numbers = x.view(-1, 1, 1, 128), x[:, :70].abs().clamp(max=64).int()
        decoded = ops.latent_attention(
            q, pool, 128, key_lengths=numbers[:, 0], page_table=numbers[:, :40] % 3
        )
        return decoded, ops.sparse_attention(q.transpose(0, 1), x[None], numbers[None], 128)

    return layer


LAYERS = [make_layer, make_experts, make_attention, make_latent_attention]


@pytest.mark.parametrize("make", LAYERS)
def test_in_one_graph_for_any_number_of_rows(target, make):
    torch.compiler.reset()
    layer = make()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (5, 12):
        x = ref.varied(rows, 128)
        with torch.compiler.set_stance("fail_on_recompile" if rows == 12 else "default"):
            results = compiled(x)
        assert all(map(torch.equal, results, layer(x)))


@pytest.mark.parametrize("make", LAYERS)
def test_with_inductor_and_in_a_cuda_graph(target, make):
    if target != "cuda:sm_90a":
        pytest.skip("needs a GPU")
    torch.compiler.reset()
    layer, x, graph = make(), ref.varied(5, 128), torch.cuda.CUDAGraph()
    assert all(map(torch.equal, torch.compile(layer, fullgraph=True)(x), layer(x)))
    with torch.cuda.graph(graph):
        results = layer(x)
    x.copy_(ref.varied(5, 128))
    graph.replay()
    assert all(map(torch.equal, results, layer(x)))


@pytest.mark.parametrize("compiled", [False, True])
def test_autograd_through_the_norms(target, compiled):
    def loss(x, w, b, rms_norm, layer_norm):
        return (rms_norm(x, w) * layer_norm(x, w, b) + rms_norm(x, None)).sum()

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 3, 96), 96, 96)]
    torch.compiler.reset()
    ours = torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss
    actual = torch.autograd.grad(ours(*leaves, ops.rms_norm, ops.layer_norm), leaves)
    exact = loss(*leaves, ref.norm, lambda *given: ref.norm(*given, 1e-5, centred=True))
    torch.testing.assert_close(actual, torch.autograd.grad(exact, leaves), rtol=1e-5, atol=1e-5)


def test_compiled_autograd_through_attention(sim):
    def loss(q, k, v, sinks):
        return ops.attention(q, k, v, causal=True, sinks=sinks).square().sum()

    shapes = (1, 5, 4, 32), (1, 9, 2, 32), (1, 9, 2, 16), 4
    leaves = [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]
    torch.compiler.reset()
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad(f(*leaves), leaves) for f in (compiled, loss)]
    assert all(map(torch.equal, *gradients))


@pytest.mark.parametrize("compiled", [False, True])
def test_a_gradient_that_does_not_exist_is_an_error_once_it_is_needed(sim, compiled):
    torch.compiler.reset()
    matmul = (
        torch.compile(ops.matmul, fullgraph=True, backend="aot_eager") if compiled else ops.matmul
    )
    y = matmul(torch.ones(4, 8, requires_grad=True), torch.ones(8, 8))
    assert_equal(y, torch.full((4, 8), 8))
    with pytest.raises(RuntimeError, match="matmul` has no gradient"):
        y.sum().backward()


def test_autograd_sees_an_update_in_place(sim):
    x, w = torch.randn(2, 32), torch.ones(32, requires_grad=True)
    loss = (x * w).sum()
    ops.quantize_in_place(x, "e2m1")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_prepared_weight_needs_no_gradient(sim):
    pair = torch.ones(8, 16).to(ref.E4M3), torch.nn.Parameter(torch.ones(1, 1))
    weight = ops.prepare_weight(pair)
    assert not weight.codes.requires_grad and not weight.scales.requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tracers_record_the_call(sim):
    x, other = torch.randn(2, 2, 16)
    for trace in (lambda f: make_fx(f)(x), lambda f: torch.jit.trace(f, x)):
        assert_equal(trace(lambda x: ops.rms_norm(x))(other), ops.rms_norm(other))


def test_a_lazily_negated_view(sim):
    x = torch.randn(2, 16, dtype=torch.complex64).conj().imag
    assert_equal(ops.rms_norm(x), ops.rms_norm(x.resolve_neg()))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_forward_mode_is_refused(sim):
    x = torch.ones(2, 8)
    with forward_ad.dual_level(), pytest.raises(tilewright.ArgumentError, match="forward-mode"):
        ops.rms_norm(forward_ad.make_dual(x, x))


def test_torch_knows_the_operators_before_their_first_call():
    script = "import torch, tilewright.ops; torch.ops.tilewright.swiglu_quantize"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_numpy_arrays(sim):
    y = ops.rms_norm(np.full((2, 8), 3, np.float32), eps=0.0)
    assert isinstance(y, np.ndarray) and np.allclose(y, 1, rtol=2e-7)


def test_after_precompile_no_number_of_rows_compiles(target, forbid):
    weight = ops.prepare_weight(ref.varied(136, 272), "fp8_block")
    w = torch.randn(272)
    ops.precompile([weight], lambda: ops.rms_norm(ref.varied(1, 272), w))
    forbid()
    for rows in (0, 1, 5, 9, 17, 33, 65, 129, 700):
        assert ops.linear(ops.rms_norm(ref.varied(rows, 272), w), weight).shape == (rows, 136)


def test_after_precompile_no_number_of_tokens_compiles_for_experts(target, forbid):
    layer = make_experts()
    ops.precompile(lambda: layer(ref.varied(1, 128)))
    forbid()
    for tokens in (0, 1, 2, 4, 7, 16, 33, 100, 400):
        assert layer(ref.varied(tokens, 128))[0].shape == (tokens, 128)


@pytest.mark.parametrize("make", [make_attention, make_latent_attention])
def test_after_precompile_no_length_compiles_for_attention(target, forbid, make):
    layer = make()
    ops.precompile(lambda: layer(ref.varied(1, 128)))
    forbid()
    for tokens in (0, 1, 3, 40, 65, 130):
        assert layer(ref.varied(tokens, 128))[1].shape[:2] == (1, tokens)


@pytest.mark.parametrize("format", FORMATS)
def test_torch_knows_what_preparing_gives(format):
    parts = checkpoint(format, (2, 200, 320))[0]
    alike = parts[0], parts[1][:, :1].expand(parts[1].shape), *parts[2:]
    for given in ([torch.randn(2, 200, 320)], parts, alike):
        arguments = *(*given, None, None)[:3], None, None, format, None
        real = torch.ops.tilewright.prepare_weight(*arguments)
        on_meta = [x.to("meta") if torch.is_tensor(x) else x for x in arguments]
        fake = torch.ops.tilewright.prepare_weight(*on_meta)
        assert [(x.shape, x.dtype) for x in fake] == [(x.shape, x.dtype) for x in real]


def test_one_rehearsed_token_stands_for_a_strided_vector(target, forbid):
    logits, masks = torch.randn(5, 12), torch.ones(5, 3, dtype=torch.bool)
    ops.precompile(lambda: ops.route(logits[:1], 2, mask=masks[:1, 0]))
    forbid()
    assert_equal(ops.route(logits, 2, mask=masks[:, 0])[1], logits.topk(2).indices)


def test_one_rehearsed_row_stands_for_any_number_in_its_layout(target, forbid):
    wide, weight = ref.varied(132, 259), ops.prepare_weight(ref.varied(64, 256))
    codes, scales = ops.quantize(wide[:, :256], scale="pow2")

    def model(rows):
        ops.rms_norm(wide[:rows, :256])
        ops.rms_norm(wide[:rows, :256:2])
        return ops.linear((codes[:rows], scales[:rows].T.contiguous().T), weight)

    ops.precompile(lambda: model(1))
    forbid()
    assert [len(model(rows)) for rows in (2, 64, 67, 132)] == [2, 64, 67, 132]
    with pytest.raises(tilewright.ArgumentError, match="to be precompiled, `x` needs a row"):
        ops.precompile(lambda: model(0))


def test_a_forbidden_compile_is_an_error_and_can_be_allowed_again(sim, forbid):
    x = torch.ones(2, 1234)
    forbid()
    with pytest.raises(
        tilewright.CompileError, match=r"(?s)must be compiled.*float32 of shape \(2, 1234"
    ):
        ops.rms_norm(x)
    forbid(False)
    assert_equal(ops.rms_norm(x, eps=0.0), x)


def test_a_rehearsal_runs_nothing_but_prepares_weights(sim):
    x, seen = torch.full((2, 128), 0.3), []

    def model():
        ops.quantize_in_place(x, "e2m1")
        seen.extend([ops.rms_norm(x), ops.prepare_weight(x, "fp8_block").scales])

    ops.precompile(model)
    assert (x == 0.3).all() and (seen[0] == 0).all() and seen[1].item() == 2.0**-10
