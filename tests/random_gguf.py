"""GGUF files of random weights, with no tokenizer."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Shape:
    family: str
    width: int = 128
    hidden: int = 192
    layers: int = 2
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 32
    words: int = 256
    context: int = 8192
    experts: int = 0


TINYLLAMA = Shape("llama", 2048, 5632, 22, 32, 4, 64, 32000)


def _tensors(shape):
    inner, shared = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    layer = {
        "attn_norm.weight": (shape.width,),
        "attn_q.weight": (inner, shape.width),
        "attn_k.weight": (shared, shape.width),
        "attn_v.weight": (shared, shape.width),
        "attn_output.weight": (shape.width, inner),
        "ffn_norm.weight": (shape.width,),
        "ffn_gate.weight": (shape.hidden, shape.width),
        "ffn_up.weight": (shape.hidden, shape.width),
        "ffn_down.weight": (shape.width, shape.hidden),
    }
    if shape.experts:
        for part in ("gate", "up", "down"):
            layer[f"ffn_{part}_exps.weight"] = shape.experts, *layer.pop(f"ffn_{part}.weight")
        layer["ffn_gate_inp.weight"] = shape.experts, shape.width
    if shape.family == "qwen2":
        layer |= {"attn_q.bias": (inner,), "attn_k.bias": (shared,), "attn_v.bias": (shared,)}
    tensors = {"token_embd.weight": (shape.words, shape.width), "output_norm.weight": (shape.width,)}
    if shape.family != "gemma":
        tensors["output.weight"] = shape.words, shape.width
    return tensors | {f"blk.{n}.{name}": size for n in range(shape.layers) for name, size in layer.items()}


def write_random(path, shape):
    """Matrices are float16, scaled so that a product keeps the variance of its input."""
    import gguf

    writer, random = gguf.GGUFWriter(path, shape.family), np.random.default_rng(0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(shape.words)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_block_count(shape.layers)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(2)
    for name, size in _tensors(shape).items():
        values = random.standard_normal(size, np.float32)
        if len(size) > 1:
            writer.add_tensor(name, (values / size[-1] ** 0.5).astype(np.float16))
        else:
            writer.add_tensor(name, 0.2 * values + ("norm" in name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
