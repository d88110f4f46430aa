"""Gives a model seeded values, and writes it as GGUF.

Rounding must not change which experts a token gets, or no tolerance would hold. So routers read only a few channels of
the residual stream, to which no layer writes. Those keep the embedding's values, up to a factor that a token's router
logits share. For the same reason the models give their routers' biases a gain of 0.
"""

import ctypes
import enum
import math
import os
import zlib
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from .models import HEAD, HEADS, HIDDEN, KV_HEADS, stem_of, within_layer

ROUTING_CHANNELS = np.arange(HIDDEN) % 23 == 5
WRITERS = ("attn_output", "ffn_down", "ffn_down_exps", "ffn_down_shexp", "ssm_out")
FIRST_BYTE = 3  # The token of the byte 0.

DECISION_TEMPLATE = (
    "{{ state }}{% for question in questions %}{{ sep }}{{ mark_question }}{{ question.instructions }}"
    "{% for option in question.options %}{{ sep }}{{ mark_option }}{{ option.key }}{% endfor %}{% endfor %}{{ sep }}."
)

# The `gguf` package does not know the last two, and cannot read Q1_0 either.
Type = enum.IntEnum("Type", {**gguf.GGMLQuantizationType.__members__, "Q2_0": 42, "F8_E4M3": 43})
gguf.GGML_QUANT_SIZES.update({Type.Q2_0: (64, 18), Type.F8_E4M3: (1, 1)})
READ_BY_GGML = (Type.Q1_0, Type.Q2_0, Type.F8_E4M3)
GGML = Path(__file__).resolve().parents[2] / "build-llama/bin/libggml-base.so"

# gguf cannot quantize to these types, so their blocks are random. Each has fp16 scales, given as {offset: value}.
RANDOM_BLOCKS = {Type.Q4_K: {0: 1, 2: 7.5}, Type.Q6_K: {208: 1}, Type.IQ1_M: {}}
RANDOM_BLOCKS |= {
    Type[name]: {0: 1} for name in ["IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "Q1_0", "Q2_0"]
}


def dequantize(data, kind):
    if kind not in READ_BY_GGML:
        return gguf.dequantize(data, gguf.GGMLQuantizationType(kind))
    values = np.empty(gguf.quant_shape_from_byte_shape(data.shape, kind), np.float32)
    ctypes.CDLL(GGML)[f"dequantize_row_{kind.name.lower()}"](data.ctypes, values.ctypes, ctypes.c_int64(values.size))
    return values


def generator(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def deviations(model, name, shape):
    """The standard deviation of each value, such that activations stay near 1."""
    stem = stem_of(name)
    if stem == "ffn_gate_inp" and name.endswith(".weight"):
        deviation = ROUTING_CHANNELS / math.sqrt(ROUTING_CHANNELS.sum())
    elif name.endswith(".bias"):
        deviation = 0.5 * ~ROUTING_CHANNELS if stem in WRITERS else 0.5
    elif stem in WRITERS:
        deviation = ~ROUTING_CHANNELS[:, None] / math.sqrt(shape[-1])
    else:
        deviation = 1 if stem == "token_embd" else 1 / math.sqrt(shape[-1])
    return np.float32(deviation * model.gains.get(within_layer(name), 1))


def random_blocks(random, kind, shape, deviation):
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // inputs, size), np.uint8)

    def scaled(factor):
        for offset, value in RANDOM_BLOCKS[kind].items():
            blocks[..., offset : offset + 2].view(np.float16)[..., 0] = factor * value
        if kind == Type.IQ1_M:  # Its scale lies in the highest nibbles of four words.
            words = blocks[..., 48:].view(np.uint16)
            words[:] = words & 0xFFF | np.float16(factor)[..., None].view(np.uint16) >> np.uint16([0, 4, 8, 12]) << 12
        return blocks.reshape(*shape[:-1], -1)

    sample = scaled(1).reshape(-1, size)[:256]
    return scaled(deviation / dequantize(sample, kind).std())


def make_tensor(model, name, shape):
    random, kind, stem = generator(name), Type[model.type_of(name)], stem_of(name)
    if stem.endswith("norm") or stem == "ssm_a" or name.endswith(".scale"):
        return random.uniform(0.5, 1.5, shape).astype(np.float32) * (-1 if stem == "ssm_a" else 1), kind
    if kind in RANDOM_BLOCKS:
        return random_blocks(random, kind, shape, deviations(model, name, shape)), kind
    values = random.standard_normal(shape, np.float32) * deviations(model, name, shape)
    if kind == Type.F8_E4M3:
        return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8), kind
    return gguf.quantize(values, gguf.GGMLQuantizationType(kind)), kind


def describe(model, path, **options):
    writer = gguf.GGUFWriter(path, model.architecture, **options)
    metadata = {
        "block_count": len(model.layers),
        "context_length": 32768,
        "embedding_length": HIDDEN,
        "feed_forward_length": HIDDEN,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    add[str] = writer.add_string
    for key, value in (metadata | model.metadata).items():
        add[type(value)](f"{model.architecture}.{key}", value)

    tokens = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    tokens |= {f"<0x{byte:02X}>": gguf.TokenType.BYTE for byte in range(256)}
    tokens |= {f"<unused{token}>": gguf.TokenType.UNUSED for token in range(len(tokens), model.vocabulary)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types([int(kind) for kind in tokens.values()])
    writer.add_add_space_prefix(False)
    writer.add_chat_template("{% for message in messages %}{{ message['content'] }}{% endfor %}")
    if "decision.type" in model.metadata:
        writer.add_string("tokenizer.chat_template.systemone", DECISION_TEMPLATE)
    return writer


def tokenize(text):
    """As llama.cpp does, for a text without blanks."""
    return [1, *(FIRST_BYTE + byte for byte in text.encode())]


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_model(model, path, *, dequantized=False, **options):
    """`dequantized` writes the very same values as F32, which llama.cpp multiplies without rounding the activations."""
    writer = describe(model, path, **options)
    for name, shape in model.shapes().items():
        data, kind = make_tensor(model, name, shape)
        if dequantized:
            data, kind = dequantize(data, kind), Type.F32
        writer.add_tensor(name, data, raw_dtype=kind)
    finish(writer)


def write_adapter(model, path, stems, rank=8):
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank / 2)
    for name in model.named(*stems):
        *stack, outputs, inputs = model.shapes()[name]
        random, a, b = generator(f"{name}.lora"), (*stack, rank, inputs), (*stack, outputs, rank)
        writer.add_tensor(f"{name}.lora_a", np.float16(random.standard_normal(a) / math.sqrt(inputs)))
        writer.add_tensor(f"{name}.lora_b", np.float16(random.standard_normal(b) * deviations(model, name, b)))
    finish(writer)


def size_of(model, names):
    shapes = model.shapes()
    return sum(math.prod(gguf.quant_shape_to_byte_shape(shapes[name], Type[model.type_of(name)])) for name in names)


def write_hollow_model(model, path):
    """A sparse file, whose tensors are all zero and take no room on the disk."""
    writer = describe(model, path)
    for name, shape in model.shapes().items():
        writer.add_tensor_info(name, shape, np.float32, size_of(model, [name]), Type[model.type_of(name)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, path.stat().st_size + size_of(model, model.shapes()) + 32 * len(model.shapes()))
