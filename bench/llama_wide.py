"""Four layers of three real models at their true widths, with random weights: they have a speed, and no meaning."""

import ctypes
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from llama_programs import PROGRAMS

HIDDEN, VOCABULARY, LAYERS = 2048, 4096, 4
DISTINCT_EXPERTS = 8  # The others repeat them, at addresses of their own.

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Part:
    """Of a layer. Shapes are NumPy's."""

    shapes: Shapes
    metadata: dict[str, Any]

    def __add__(self, other: "Part") -> "Part":
        return Part(self.shapes | other.shapes, self.metadata | other.metadata)


def feed_forward(width: int, suffix: str, *stack: int) -> Shapes:
    inward = (*stack, width, HIDDEN)
    return {f"ffn_gate_{suffix}": inward, f"ffn_up_{suffix}": inward, f"ffn_down_{suffix}": (*stack, HIDDEN, width)}


def moe(experts: int, used: int, width: int, norm: str = "ffn_norm") -> Part:
    shapes = {norm: (HIDDEN,), "ffn_gate_inp": (experts, HIDDEN)} | feed_forward(width, "exps", experts)
    widths = dict.fromkeys(["feed_forward_length", "expert_feed_forward_length"], width)
    return Part(shapes, {"expert_count": experts, "expert_used_count": used} | widths)


def heads_of(count: int, kv_count: int, key: int, value: int) -> dict[str, Any]:
    sizes = {"head_count": count, "head_count_kv": kv_count, "key_length": key, "value_length": value}
    return {f"attention.{name}": size for name, size in sizes.items()}


def grouped_attention(heads: int, kv_heads: int, size: int, q_rows: int) -> Part:
    shapes: Shapes = {"attn_q": (q_rows, HIDDEN), "attn_output": (HIDDEN, heads * size)}
    shapes |= dict.fromkeys(["attn_k", "attn_v"], (kv_heads * size, HIDDEN))
    shapes |= dict.fromkeys(["attn_q_norm", "attn_k_norm"], (size,))
    return Part(shapes, heads_of(heads, kv_heads, size, size))


def latent_attention(heads: int, q_rank: int, rank: int, size: int, rotated: int) -> Part:
    shapes: Shapes = {"attn_q_a": (q_rank, HIDDEN), "attn_q_b": (heads * (size + rotated), q_rank)}
    shapes |= {"attn_q_a_norm": (q_rank,), "attn_kv_a_norm": (rank,), "attn_kv_a_mqa": (rank + rotated, HIDDEN)}
    shapes |= {"attn_k_b": (heads, rank, size), "attn_v_b": (heads, size, rank), "attn_output": (HIDDEN, heads * size)}
    sizes = {"q_lora_rank": q_rank, "kv_lora_rank": rank, "key_length_mla": size + rotated, "value_length_mla": size}
    metadata = {f"attention.{name}": value for name, value in sizes.items()} | {"rope.dimension_count": rotated}
    return Part(shapes, metadata | heads_of(heads, 1, rank + rotated, rank))


def gated_delta(heads: int, key_heads: int, size: int) -> Part:
    inner, channels = heads * size, (heads + 2 * key_heads) * size
    shapes: Shapes = {"attn_qkv": (channels, HIDDEN), "attn_gate": (inner, HIDDEN), "ssm_out": (HIDDEN, inner)}
    shapes |= {"ssm_conv1d": (channels, 4), "ssm_norm": (size,), "ssm_dt.bias": (heads,), "ssm_a": (heads,)}
    shapes |= dict.fromkeys(["ssm_alpha", "ssm_beta"], (heads, HIDDEN))
    sizes = {"conv_kernel": 4, "inner_size": inner, "state_size": size, "time_step_rank": heads}
    return Part(shapes, {f"ssm.{name}": value for name, value in (sizes | {"group_count": key_heads}).items()})


DEEPSEEK_EXPERTS = moe(64, 4, 1536) + Part(
    feed_forward(1536, "shexp"),
    {"leading_dense_block_count": 0, "expert_shared_count": 1, "expert_weights_scale": 1.0, "expert_gating_func": 1},
)
QWEN35_EXPERTS = moe(256, 8, 512, "post_attention_norm") + Part(
    feed_forward(512, "shexp") | {"ffn_gate_inp_shexp": (HIDDEN,)},
    {"expert_shared_feed_forward_length": 512, "full_attention_interval": LAYERS}
    | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]},
)

WIDE_MODELS = {
    # Qwen3-30B-A3B.
    "grouped": ("qwen3moe", [grouped_attention(32, 4, 128, q_rows=4096) + moe(128, 8, 768)] * LAYERS),
    # DeepSeek's attention, with 16 heads.
    "latent": ("deepseek2", [latent_attention(16, 768, 512, 128, 64) + DEEPSEEK_EXPERTS] * LAYERS),
    # Qwen3.5-35B-A3B, whose queries come with gates.
    "delta": (
        "qwen35moe",
        [gated_delta(32, 16, 128) + QWEN35_EXPERTS] * (LAYERS - 1)
        + [grouped_attention(16, 2, 256, q_rows=8192) + QWEN35_EXPERTS],
    ),
}
# The grouped model again, with its experts in another type.
FEW_BITS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
WIDE_MODELS |= {f"grouped-{kind}": WIDE_MODELS["grouped"] for kind in FEW_BITS}


def random_q4_k(random: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """The `gguf` package cannot quantize to it. Random codes around a mean of zero have a deviation of about 300."""
    blocks = random.integers(0, 256, (*shape[:-1], shape[-1] // 256, 144), np.uint8)
    blocks[..., :4].view(np.float16)[:] = np.array([1, 7.5]) / 300 / np.sqrt(shape[-1])
    return blocks.reshape(*shape[:-1], -1)


def random_blocks(random: np.random.Generator, shape: tuple[int, ...], kind: gguf.GGMLQuantizationType) -> np.ndarray:
    """Drawn from a few thousand that ggml has quantized, which is slow."""
    inputs, size = gguf.GGML_QUANT_SIZES[kind]
    values = random.normal(0, shape[-1] ** -0.5, (2048, inputs)).astype(np.float32)
    blocks, importance = np.empty((len(values), size), np.uint8), np.ones(inputs, np.float32)
    sizes = map(ctypes.c_int64, (0, *values.shape))
    ggml = ctypes.CDLL(str(PROGRAMS / "libggml-base.so"))
    ggml.ggml_quantize_chunk(int(kind), values.ctypes, blocks.ctypes, *sizes, importance.ctypes)
    return random.choice(blocks, (*shape[:-1], shape[-1] // inputs)).reshape(*shape[:-1], -1)


def random_tensor(name: str, shape: tuple[int, ...], experts: str) -> tuple[np.ndarray, gguf.GGMLQuantizationType]:
    random, types = np.random.default_rng(zlib.crc32(name.encode())), gguf.GGMLQuantizationType
    if "norm" in name or name.endswith("ssm_a"):
        return random.uniform(0.5, 1.5, shape).astype(np.float32) * (1 if "norm" in name else -0.1), types.F32
    if "token_embd" in name:  # It outweighs the layers, so that the tokens spread over the experts.
        return random.normal(0, 4, shape).astype(np.float16), types.F16
    if "_exps" in name:
        distinct, kind = (DISTINCT_EXPERTS, *shape[1:]), types[experts or "Q4_K"]
        blocks = random_blocks(random, distinct, kind) if experts else random_q4_k(random, distinct)
        return np.tile(blocks, (shape[0] // DISTINCT_EXPERTS, 1, 1)), kind
    kind = types.F32 if len(shape) == 1 or "gate_inp" in name or "conv1d" in name else types.Q8_0
    if kind == types.Q8_0 and shape[-1] % 256 == 0:
        return random_q4_k(random, shape), types.Q4_K
    return gguf.quantize(random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32), kind), kind


def write_wide_model(name: str, path: Path) -> None:
    architecture, layers = WIDE_MODELS[name]
    writer = gguf.GGUFWriter(path, architecture)
    metadata = {"block_count": LAYERS, "embedding_length": HIDDEN, "context_length": 2**18, "vocab_size": VOCABULARY}
    kinds = {int: gguf.GGUFValueType.UINT32, float: gguf.GGUFValueType.FLOAT32, list: gguf.GGUFValueType.ARRAY}
    everything = sum(layers, Part({}, metadata | {"attention.layer_norm_rms_epsilon": 1e-6}))
    for key, value in everything.metadata.items():
        writer.add_key_value(f"{architecture}.{key}", value, kinds[type(value)])
    writer.add_tokenizer_model("llama")
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_token_list(special + [f"word{token}" for token in range(len(special), VOCABULARY)])

    shapes: Shapes = {"token_embd": (VOCABULARY, HIDDEN), "output": (VOCABULARY, HIDDEN), "output_norm": (HIDDEN,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{stem}": shape for stem, shape in (layer.shapes | {"attn_norm": (HIDDEN,)}).items()}
    for stem, shape in shapes.items():
        tensor = stem if stem.endswith((".bias", "ssm_a")) else f"{stem}.weight"
        data, kind = random_tensor(tensor, shape, experts=name.partition("-")[2])
        writer.add_tensor(tensor, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
