"""Language models for the tests and benchmarks: a small real one, and seeded ones of any size."""

import itertools
import re
import subprocess

import gguf
import numpy as np
import torch

from gguf_weights import FORMATS, decoded, random_blocks
from runner import COMMAND
from tilewright.nn import swap_linears

PROGRAM = COMMAND.with_name("generate")
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {"layers": 2, "width": 256, "hidden": 512, "heads": 4, "kv_heads": 2, "vocabulary": 300}


def perplexity(name, format=None, group=None, window=512):
    """Of the start of five chapters of Python's reference manual, which comes with it."""
    from pydoc_data.topics import topics

    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if format:
        swap_linears(model, format, group=group)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = [
        topics[topic] for topic in ("objects", "execmodel", "types", "exceptions", "comparisons")
    ]
    rows = [torch.tensor(tokenizer.encode(" ".join(text.split()))[:window])[None] for text in texts]
    with torch.no_grad():
        return torch.stack([model(row, labels=row).loss for row in rows]).mean().exp().item()


def generate(model, prompt, *flags, status=0):
    """The text, and what went to standard error."""
    words = [PROGRAM, *map(str, (model, *flags)), "--", prompt]
    done = subprocess.run(words, capture_output=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stdout.decode(errors="replace").removesuffix("\n"), done.stderr.decode(
        errors="replace"
    )


def traced(model, prompt, vocabulary, *flags):
    """The prompt's tokens, those that follow, the logits of each of those, and the text."""
    path = model.with_suffix(".trace")
    text = generate(model, prompt, "--trace", path, *flags)[0]
    words = torch.from_numpy(np.fromfile(path, np.int32))
    given, steps = words[1 : 1 + words[0]], words[1 + words[0] :].view(-1, 1 + vocabulary)
    return given.tolist(), steps[:, 0].tolist(), steps[:, 1:].view(torch.float32), text


def tokens_per_second(model, *flags):
    """And the limit that it reports."""
    report = generate(model, "Once upon a time", *flags)[1]
    return tuple(map(float, re.search(r"(\S+) tokens/s .* of the (\S+)", report).groups()))


def weight_bytes(path):
    return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)


def seeded_matrix(kind, rows, columns):
    """Rows of bytes whose products keep their input's size, and a function that decodes them."""
    if kind in ("f16", "bf16"):
        values = torch.randn(rows, columns) / columns**0.5
        values = values.half() if kind == "f16" else values.bfloat16()
        return values.view(torch.uint8), values.double
    given = random_blocks(kind, rows, columns)
    if kind == "i2_s":
        given[1].fill_(columns**-0.5)
        return torch.cat([given[0].flatten(), given[1].view(torch.uint8)]), lambda: decoded(
            kind, given
        )
    blocks, excess = (
        given.view(-1, FORMATS[kind][1]),
        decoded(kind, given[:16]).std() * columns**0.5,
    )
    for offset in FORMATS[kind][2]:
        scales = blocks[:, offset : offset + 2].contiguous().view(torch.float16)
        blocks[:, offset : offset + 2] = (scales / excess.item()).view(torch.uint8)
    if kind == "mxfp4":
        blocks[:, 0] -= int(excess.log2().round())
    return given, lambda: decoded(kind, given)


def write_model(path, kinds, sizes=TINY, tied=False, changes=lambda writer: None, pieces=()):
    """A Llama whose matrices take the kinds in turn, with SentencePiece's bytes and these pieces.

    Gives a function for each tensor, which computes its values.
    """
    writer, tensors, kinds = gguf.GGUFWriter(path, "llama"), {}, itertools.cycle(kinds)
    layers, width, hidden, heads, kv_heads, vocabulary = sizes.values()
    for key, value in {
        "block_count": layers, "embedding_length": width, "feed_forward_length": hidden,
        "attention.head_count": heads, "attention.head_count_kv": kv_heads, "context_length": 400,
    }.items():  # fmt: skip
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = ["<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    tokens += [f"\u2581w{number}" for number in range(len(tokens), vocabulary)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    writer.add_token_scores([-float(number) for number in range(vocabulary)])
    writer.add_token_types([3, *[6] * 256, *[1] * (vocabulary - 257)])
    writer.add_bos_token_id(0)

    def add(name, *shape):
        if len(shape) == 1:
            values = torch.rand(shape) + 0.5
            tensors[name] = values.double
            return writer.add_tensor(f"{name}.weight", values.numpy())
        kind = next(kinds)
        stored, tensors[name] = seeded_matrix(kind, *shape)
        number = 36 if kind == "i2_s" else gguf.GGMLQuantizationType[kind.upper()]
        writer.add_tensor(f"{name}.weight", stored.view(torch.int8).numpy(), shape, number)

    add("token_embd", vocabulary, width)
    add("output_norm", width)
    add("rope_freqs", width // heads // 2)
    if not tied:
        add("output", vocabulary, width)
    of_keys = width // heads * kv_heads
    for layer in range(layers):
        for name, shape in {
            "attn_norm": [width], "attn_q": [width, width], "attn_k": [of_keys, width],
            "attn_v": [of_keys, width], "attn_output": [width, width], "ffn_norm": [width],
            "ffn_gate": [hidden, width], "ffn_up": [hidden, width], "ffn_down": [width, hidden],
        }.items():  # fmt: skip
            add(f"blk.{layer}.{name}", *shape)
    changes(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return tensors


def exact_logits(tensors, tokens):
    w = {name: values() for name, values in tensors.items()}
    head = TINY["width"] // TINY["heads"]
    rates = 10000 ** (-torch.arange(0, head, 2).double() / head) / w["rope_freqs"]
    turns = torch.polar(torch.ones(()).double(), torch.arange(len(tokens))[:, None] * rates)

    def norm(x, name):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], w[name], 1e-5)

    def rotate(x):
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * turns).flatten(-2)

    x = w["token_embd"][tokens]
    for own in (f"blk.{layer}." for layer in range(TINY["layers"])):
        y = norm(x, own + "attn_norm")
        q, k, v = (
            (y @ w[f"{own}attn_{n}"].T).unflatten(1, (-1, head)).transpose(0, 1) for n in "qkv"
        )
        y = torch.nn.functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + y.transpose(0, 1).flatten(1) @ w[own + "attn_output"].T
        gate, up = (norm(x, own + "ffn_norm") @ w[f"{own}ffn_{n}"].T for n in ("gate", "up"))
        x = x + torch.nn.functional.silu(gate) * up @ w[own + "ffn_down"].T
    return norm(x, "output_norm") @ w.get("output", w["token_embd"]).T
