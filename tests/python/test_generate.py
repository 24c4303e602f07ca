"""examples/generate: on seeded models against float64, and on a real one against transformers."""

import runpy
import struct

import gguf
import numpy as np
import pytest
import torch

from attending import relative_error
from gguf_weights import FORMATS
from models import SMALL_MODEL, TINY, exact_logits, generate, tokens_per_second, traced, write_model
from runner import ROOT

VOCABULARY = TINY["vocabulary"]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TEXTS = [
    "It's 2026, and we'll   pay $1,234.50!\n\n\tDon't.  ",
    "naïve 日本語 ½ ١٢٣ 🙂\r\n x\u0301",
    "<|im_start|>user\nHi<|im_end|> <|im_",
    " " * 3000 + "a" * 3000,
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kinds", "prompt", "most"),
    [(["f16"], "x" * 290, 0.004), (["q4_k"], "abc", 0.03), ([*FORMATS, "bf16"], "ab", 0.03)],
    ids=["f16", "q4_k", "mixed"],
)
def test_a_seeded_model(path, device, kinds, prompt, most):
    """Blocks multiply activations of 8 bits."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    tensors = write_model(path, kinds, tied=kinds == ["q4_k"])
    given, chosen, logits, _ = traced(path, prompt, VOCABULARY, "--device", device, "-n", 6)
    assert chosen == logits.argmax(1).tolist() and len(chosen) == 6
    assert relative_error(logits, exact_logits(tensors, given + chosen[:-1])[-6:]) < most
    if device == "cuda":
        on_cpu = traced(path, prompt, VOCABULARY, "--device", "cpu", "-n", 6)
        assert on_cpu[1] == chosen and relative_error(logits, on_cpu[2].double()) < most


def test_sampling_follows_the_seed_and_stops_at_the_end_of_the_context(path):
    write_model(path, ["f16"])
    flags = "--device", "cpu", "--temperature", 1, "--top-k", 9, "--top-p", 0.9, "-n", 999
    runs = [traced(path, "x" * 380, VOCABULARY, *flags, "--seed", seed) for seed in (1, 1, 2)]
    assert runs[0][1] == runs[1][1] != runs[2][1]
    given, chosen, logits, _ = runs[0]
    assert len(given + chosen) == 401
    assert (logits.topk(9).indices == torch.tensor(chosen)[:, None]).any(1).all()
    assert min(tokens_per_second(path, "--device", "cpu", "-n", 4)) > 0


def test_sentence_piece(path):
    pieces = ["\u2581", "a", "b", "c", "bc", "ab", "\u2581a", "\u2581abc"]
    write_model(path, ["f16"], pieces=pieces)
    given, chosen, _, text = traced(path, "abc cab<s>é", VOCABULARY, "--device", "cpu", "-n", 9)
    spellings = ["<s>", *(bytes([byte]) for byte in range(256)), *pieces]
    assert [spellings[token] for token in given] == [
        "<s>", "\u2581abc", "\u2581", "c", "ab", "<s>", "\u2581", b"\xc3", b"\xa9",
    ]  # fmt: skip
    texts = [b"", *spellings[1:257], *(piece.replace("\u2581", " ").encode() for piece in pieces)]
    texts += [b" w%d" % token for token in range(len(texts), VOCABULARY)]
    assert text == b"".join(texts[token] for token in chosen).decode(errors="replace")


def setting(key, value):
    return lambda writer: writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (setting("general.architecture", "mamba"), "its architecture is `mamba`"),
        (setting("llama.block_count", 3), "`blk.2.attn_norm.weight` is missing"),
        (setting("llama.block_count", "two"), "`llama.block_count` has the wrong type"),
        (setting("llama.attention.head_count", 0), "is 0, and not from 1 to 256"),
        (setting("llama.feed_forward_length", 256), "must be 256 x 256, but is 512 x 256"),
        (setting("llama.rope.scaling.type", "yarn"), "`yarn` is not supported"),
        (setting("llama.rope.scaling.attn_factor", 2.0), "`attn_factor` is not supported"),
        (setting("tokenizer.ggml.model", "bert"), "the tokenizer `bert`"),
        (setting("split.count", 2), "`split.count` is 2"),
        (lambda w: w.add_tensor("blk.0.attn_q.bias", np.zeros(256, "f")), "which Llama has not"),
        (lambda w: w.tensors[0]["output.weight"].tensor.fill(-1), "logits that are not numbers"),
    ],
)
def test_a_file_that_it_cannot_run_is_refused(path, changes, message):
    write_model(path, ["f16"], changes=changes)
    error = generate(path, "a", "--device", "cpu", status=1)[1]
    assert error.startswith(f"{path}: error: ") and message in error


def test_damaged_files_and_wrong_requests(path):
    write_model(path, ["f16"])
    assert "but the model takes 1 to 400" in generate(path, "x" * 400, status=1)[1]
    assert "`top_p` must be" in generate(path, "x", "--top-p", 2, "--device", "cpu", status=1)[1]
    assert "cannot be written" in generate(path, "x", "--trace", path.parent, status=1)[1]
    assert "would overwrite" in generate(path, "x", "--trace", path, status=1)[1]
    whole = path.read_bytes()
    for content, message in [
        (b"", "truncated"),
        (whole[:500], "truncated"),
        (whole[:-1], "it ends before `blk.1.ffn_down.weight` does"),
        (b"version https://git-lfs", "it is not GGUF"),
        (whole[:4] + struct.pack(">I", 3) + whole[8:], "its version is 50331648"),
        (whole[:8] + b"\xff" * 8 + whole[16:], "damaged"),
    ]:
        path.write_bytes(content)
        assert message in generate(path, "a", status=1)[1]


@pytest.mark.full
@pytest.mark.parametrize(("kind", "most"), [("f16", 0.003), ("q8_0", 0.08)])
def test_a_real_model_against_transformers(path, kind, most):
    import transformers

    runpy.run_path(ROOT / "examples/generate/convert.py")["convert"](SMALL_MODEL, path, kind)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype=torch.float32)
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(question, tokenize=False, add_generation_prompt=True)
    size = model.config.vocab_size
    given, chosen, logits, text = traced(path, prompt, size, "--device", "cpu", "-n", 40)
    assert given == tokenizer.encode(prompt)
    assert text == tokenizer.decode(chosen, skip_special_tokens=True)
    with torch.no_grad():
        theirs = model(torch.tensor([given + chosen[:-1]])).logits[0, len(given) - 1 :]
    assert relative_error(logits, theirs.double()) < most
    if kind == "f16":
        greedy = model.generate(torch.tensor([given]), max_new_tokens=40, do_sample=False)
        assert greedy[0].tolist() == given + chosen
        # `AutoTokenizer` builds GPT-2's, without this model's step that splits digits off.
        own = transformers.PreTrainedTokenizerFast.from_pretrained(SMALL_MODEL)
        for sample in TEXTS:
            assert traced(path, sample, size, "-n", 1)[0] == own.encode(sample)
