"""Converts a Llama model from Hugging Face to GGUF. Needs transformers and the gguf package."""

import argparse
import json
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import transformers

TYPES = ("f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "mxfp4")


def describe_model(writer: gguf.GGUFWriter, config: Any) -> None:
    rope = config.rope_parameters
    if (config.model_type, config.hidden_act, rope["rope_type"]) != ("llama", "silu", "default"):
        raise SystemExit("error: this converts only Llama, with SiLU and plain rotary embeddings")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(rope["rope_theta"])


def describe_tokenizer(writer: gguf.GGUFWriter, tokenizer: dict[str, Any], config: Any) -> None:
    splitter = tokenizer["pre_tokenizer"] or {}
    options = ("type", "individual_digits", "add_prefix_space", "use_regex")
    steps = tuple(
        tuple(map(step.get, options)) for step in splitter.get("pretokenizers", [splitter])
    )
    words, digits = ("ByteLevel", None, False, True), ("Digits", True, None, None)
    known = {(words,): "gpt-2", (digits, words): "smollm"}
    adds_tokens = (tokenizer["post_processor"] or {}).get("type", "ByteLevel") != "ByteLevel"
    if steps not in known or tokenizer["normalizer"] or adds_tokens:
        raise SystemExit("error: this converts only tokenizers like GPT-2's and SmolLM's")
    tokens = [f"[unused {i}]" for i in range(config.vocab_size)]
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for spelling, number in tokenizer["model"]["vocab"].items():
        tokens[number] = spelling
    for added in tokenizer["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType["CONTROL" if added["special"] else "USER_DEFINED"]
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(known[steps])
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_eos_token_id(int(np.ravel(config.eos_token_id)[0]))


def tensors_of(model: Any) -> dict[str, np.ndarray]:
    config, tensors = model.config, {}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        values = parameter.detach().float().numpy()
        if "q_proj" in name or "k_proj" in name:  # The two halves of each head become pairs.
            halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[-1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        tensors[names.get_name(name, (".weight", ".bias"))] = values
    return tensors


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def convert(name: str, path: Path, kind: str = "f16") -> None:
    """`name` is a model on the hub, or a folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    tokenizer = Path(transformers.utils.cached_file(name, "tokenizer.json")).read_bytes()
    writer = gguf.GGUFWriter(path, "llama")
    describe_model(writer, model.config)
    describe_tokenizer(writer, json.loads(tokenizer), model.config)
    for own, values in tensors_of(model).items():
        stored = gguf.GGMLQuantizationType[kind.upper() if values.ndim == 2 else "F32"]
        writer.add_tensor(own, gguf.quantize(values, stored), raw_dtype=stored)
    finish(writer)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="such as HuggingFaceTB/SmolLM2-135M-Instruct, or a folder")
    parser.add_argument("file", type=Path)
    parser.add_argument("--type", choices=TYPES, default="q8_0")
    options = parser.parse_args()
    convert(options.model, options.file, options.type)
