"""Small models of real architectures: their metadata, and the shape and type of each tensor. Shapes are NumPy's."""

import re
from dataclasses import dataclass, field, replace

HIDDEN = 256  # One block of a K-quant.
HEADS, KV_HEADS, HEAD = 4, 2, 64
EXPERTS = 8
EXPERT_STEMS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")


@dataclass(frozen=True, eq=False)
class Model:
    architecture: str
    layers: list[dict[str, tuple[int, ...]]]
    metadata: dict = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)  # By stem, and "" for the other matrices. Q8_0 by default.
    gains: dict[str, float] = field(default_factory=dict)  # Factors on the values, by the name within a layer.
    vocabulary: int = 301
    tied: bool = False
    others: dict[str, tuple[int, ...] | None] = field(default_factory=dict)  # Outside the layers. None drops one.

    @property
    def head(self):
        return "token_embd" if self.tied else "output"

    def shapes(self):
        head = {} if self.tied else matrices(output=(self.vocabulary, HIDDEN))
        shapes = matrices(token_embd=(self.vocabulary, HIDDEN)) | norms("output") | head
        for index, layer in enumerate(self.layers):
            shapes |= {f"blk.{index}.{name}": shape for name, shape in layer.items()}
        return {name: shape for name, shape in (shapes | self.others).items() if shape is not None}

    def named(self, *stems):
        return [name for name in self.shapes() if stem_of(name) in stems and name.endswith(".weight")]

    def type_of(self, name):
        stem = stem_of(name)
        if not name.endswith(".weight") or "norm" in name or stem in ("ffn_gate_inp", "ssm_conv1d", "token_types"):
            return "F32"
        return self.types.get(stem, self.types.get("", "Q8_0"))

    def amplified(self, factors):
        gains = {name: self.gains.get(name, 1) * factor for name, factor in factors.items()}
        return replace(self, gains=self.gains | gains)


def within_layer(name):
    return re.sub(r"^(dec\.)?blk\.\d+\.|^decision\.", "", name)


def stem_of(name):
    return within_layer(name).partition(".")[0]


def matrices(**shapes):
    return {f"{stem}.weight": shape for stem, shape in shapes.items()}


def norms(*stems, width=HIDDEN):
    return {f"{stem}_norm.weight": (width,) for stem in stems}


def prefixed(prefix, tensors):
    return {prefix + name: shape for name, shape in tensors.items()}


def biased(tensors):
    return tensors | {f"{stem_of(name)}.bias": shape[:-1] or shape for name, shape in tensors.items()}


def feed_forward(width, suffix="", stack=(), inputs=("gate", "up")):
    shapes = {f"ffn_{part}{suffix}": (*stack, width, HIDDEN) for part in inputs}
    return matrices(**shapes, **{f"ffn_down{suffix}": (*stack, HIDDEN, width)})


def experts(width, count=EXPERTS, inputs=("gate", "up")):
    return matrices(ffn_gate_inp=(count, HIDDEN)) | feed_forward(width, "_exps", (count,), inputs)


def routing(width, used, count=EXPERTS):
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": width}


ATTENTION = matrices(
    attn_q=(HEADS * HEAD, HIDDEN),
    attn_k=(KV_HEADS * HEAD, HIDDEN),
    attn_v=(KV_HEADS * HEAD, HIDDEN),
    attn_output=(HIDDEN, HEADS * HEAD),
)
PLAIN = norms("attn", "ffn") | ATTENTION
QWEN = PLAIN | norms("attn_q", "attn_k", width=HEAD)
LATENT = (
    norms("attn", "ffn")
    | norms("attn_q_a", width=96)
    | norms("attn_kv_a", width=64)
    | matrices(attn_q_a=(96, HIDDEN), attn_q_b=(HEADS * 48, 96), attn_kv_a_mqa=(64 + 16, HIDDEN))
    | matrices(attn_k_b=(HEADS, 64, 32), attn_v_b=(HEADS, 32, 64), attn_output=(HIDDEN, HEADS * 32))
)
# 8 heads of 32, and 2 groups with a state of 16.
MAMBA = (
    norms("attn")
    | matrices(ssm_in=(2 * 256 + 64 + 8, HIDDEN), ssm_norm=(2, 128), ssm_out=(HIDDEN, 256))
    | biased(matrices(ssm_conv1d=(256 + 64, 4)))
    | {"ssm_dt.bias": (8,), "ssm_a": (8, 1), "ssm_d": (8, 1)}
)

# A tied head, and biases that ggml adds to our products.
LLAMA = Model(
    "llama",
    [PLAIN | biased(feed_forward(352))] * 2,
    {"feed_forward_length": 352},
    {"token_embd": "Q6_K", "attn_q": "Q4_0", "attn_k": "F16", "attn_v": "BF16", "ffn_gate": "Q4_K", "ffn_up": "Q6_K"},
    tied=True,
)

QWEN3MOE = Model(
    "qwen3moe",
    [QWEN | experts(256)] * 2,
    routing(256, used=3),
    {"": "Q4_K", "attn_v": "Q6_K", "ffn_down_exps": "Q6_K", "output": "Q6_K"},
)

# Gate and up are large enough to reach the clamp at 7.
GPT_OSS = Model(
    "gpt-oss",
    [norms("attn", "post_attention") | biased(ATTENTION | experts(160)) | {"attn_sinks.weight": (HEADS,)}] * 2,
    routing(160, used=4) | {"attention.sliding_window": 16},
    {"ffn_gate_exps": "MXFP4", "ffn_up_exps": "MXFP4", "ffn_down_exps": "MXFP4", "attn_sinks": "F32"},
    {"ffn_gate_exps.weight": 4, "ffn_up_exps.weight": 4, "ffn_down_exps.weight": 1 / 8, "ffn_gate_inp.bias": 0},
)

# Latent attention, a leading dense layer and a shared expert.
DEEPSEEK2 = Model(
    "deepseek2",
    [LATENT | feed_forward(224), *[LATENT | experts(96) | feed_forward(96, "_shexp")] * 2],
    routing(96, used=2)
    | {"feed_forward_length": 224, "leading_dense_block_count": 1, "expert_shared_count": 1}
    | {"expert_weights_scale": 2.5, "attention.head_count_kv": 1, "rope.dimension_count": 16}
    | {"attention.q_lora_rank": 96, "attention.kv_lora_rank": 64, "attention.key_length": 80}
    | {"attention.value_length": 64, "attention.key_length_mla": 48, "attention.value_length_mla": 32},
    {"ffn_gate_exps": "Q4_0", "ffn_up_exps": "Q4_0", "ffn_down_exps": "Q5_0", "ffn_gate_up_exps": "Q4_0"},
)

MERGED = experts(96, inputs=()) | matrices(ffn_gate_up_exps=(EXPERTS, 2 * 96, HIDDEN)) | feed_forward(96, "_shexp")
MERGED_GATE_AND_UP = replace(DEEPSEEK2, layers=[DEEPSEEK2.layers[0], *[LATENT | MERGED] * 2])

# A factor for each expert's results, as Gemma 4 has. NVFP4 files have one for gate and up too.
SCALED = replace(QWEN3MOE, layers=[QWEN3MOE.layers[0] | {"ffn_down_exps.scale": (EXPERTS,)}] * 2)
ALL_SCALED = replace(
    SCALED, layers=[SCALED.layers[0] | {f"ffn_{m}_exps.scale": (EXPERTS,) for m in ("gate", "up")}] * 2
)

# Each token attends to the 64 positions that an indexer picks. With few heads, its scores would tie at 0.
INDEXER_PART = biased(norms("k", width=64)) | matrices(proj=(32, HIDDEN), attn_k=(64, HIDDEN), attn_q_b=(32 * 64, 96))
INDEXER = replace(
    DEEPSEEK2,
    architecture="deepseek32",
    layers=[layer | prefixed("indexer.", INDEXER_PART) for layer in DEEPSEEK2.layers],
    metadata=DEEPSEEK2.metadata
    | {"attention.indexer.head_count": 32, "attention.indexer.key_length": 64, "attention.indexer.top_k": 64}
    | {"expert_gating_func": 1},
)

# A gated-delta layer, whose 6 heads of 32 share 3 of keys, and then one of attention with a gate.
GATED_DELTA = (
    matrices(attn_qkv=(12 * 32, HIDDEN), attn_gate=(6 * 32, HIDDEN), ssm_conv1d=(12 * 32, 4), ssm_norm=(32,))
    | matrices(ssm_beta=(6, HIDDEN), ssm_alpha=(6, HIDDEN), ssm_out=(HIDDEN, 6 * 32))
    | {"ssm_dt.bias": (6,), "ssm_a": (6,)}
)
GATED_ATTENTION = ATTENTION | matrices(attn_q=(2 * HEADS * HEAD, HIDDEN)) | norms("attn_q", "attn_k", width=HEAD)
GATED_SHARED = norms("attn", "post_attention") | feed_forward(96, "_shexp") | matrices(ffn_gate_inp_shexp=(HIDDEN,))
DELTA = Model(
    "qwen35moe",
    [mixer | GATED_SHARED | experts(96) for mixer in (GATED_DELTA, GATED_ATTENTION)],
    routing(96, used=2)
    | {"expert_shared_feed_forward_length": 96, "full_attention_interval": 2}
    | {"rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0], "ssm.conv_kernel": 4}
    | {"ssm.inner_size": 6 * 32, "ssm.state_size": 32, "ssm.time_step_rank": 6, "ssm.group_count": 3},
    {"ffn_gate_inp_shexp": "F32"},
)

# A further layer predicts the token after the next.
NEXT_TOKEN = prefixed("nextn.", matrices(eh_proj=(HIDDEN, 2 * HIDDEN), enorm=(HIDDEN,), hnorm=(HIDDEN,)))
WITH_MTP = replace(
    DELTA, layers=[*DELTA.layers, DELTA.layers[1] | NEXT_TOKEN], metadata=DELTA.metadata | {"nextn_predict_layers": 1}
)

# One expert for each token, whose routing weight multiplies its input. llama.cpp needs the fourth layer, which has no
# rotary embedding.
LLAMA4 = Model(
    "llama4",
    [PLAIN | experts(128) | feed_forward(128, "_shexp")] * 4,
    routing(128, used=1) | {"interleave_moe_layer_step": 1},
    {"ffn_gate_exps": "Q4_K", "ffn_up_exps": "Q8_0", "ffn_down_exps": "Q4_0"},
)

# A Mamba layer, an attention layer, and experts that have no gate and square a ReLU.
UNGATED = experts(160, inputs=["up"]) | feed_forward(96, "_shexp", inputs=["up"]) | {"exp_probs_b.bias": (EXPERTS,)}
NEMOTRON = Model(
    "nemotron_h_moe",
    [MAMBA, norms("attn") | ATTENTION, norms("attn") | UNGATED],
    routing(160, used=3)
    | {"feed_forward_length": [0, 0, 160], "attention.head_count_kv": [0, KV_HEADS, 0]}
    | {"expert_shared_count": 1, "expert_shared_feed_forward_length": 96, "expert_weights_norm": True}
    | {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 16, "ssm.time_step_rank": 8}
    | {"ssm.group_count": 2, "attention.layer_norm_epsilon": 1e-5},
    {"ffn_up_exps": "Q6_K", "ssm_in": "Q4_0"},
    {"exp_probs_b.bias": 0},
)

# The first Mamba, in which each of 512 channels is a head, and each element of a state has its own decay.
FIRST_MAMBA_LAYER = (
    norms("attn")
    | matrices(ssm_in=(2 * 512, HIDDEN), ssm_x=(32 + 2 * 16, 512), ssm_out=(HIDDEN, 512))
    | biased(matrices(ssm_conv1d=(512, 4), ssm_dt=(512, 32)))
    | {"ssm_a": (512, 16), "ssm_d": (512,)}
)
FIRST_MAMBA = Model(
    "mamba",
    [FIRST_MAMBA_LAYER] * 2,
    {"ssm.conv_kernel": 4, "ssm.inner_size": 512, "ssm.state_size": 16, "ssm.time_step_rank": 32},
)

# SwiGLU with a clamp. The experts are so narrow that one of three PEs has none of their 32 columns.
MAPLE = Model(
    "maple",
    [QWEN | experts(32)] * 2,
    routing(32, used=2)
    | {"swiglu_clamp_exp": 1.0, "attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]},
    gains={"ffn_down_exps.weight": 2},
)

# A gate with ReLU, and a router that reads the input of the attention.
SMALLTHINKER = Model("smallthinker", [PLAIN | experts(96)] * 2, routing(96, used=2) | {"expert_gating_func": 1})

# A gate with GELU.
GROK = Model(
    "grok",
    [PLAIN | norms("attn_output", "layer_output") | experts(96)] * 2,
    routing(96, used=2) | {"embedding_scale": 1.0},
)

# Float weights round next to nothing, so this one is held to the closest tolerance.
FLOATS = replace(GPT_OSS, types={"": "F16", "ffn_up_exps": "BF16", "attn_q": "F32", "attn_sinks": "F32"})

ARCHITECTURES = {
    "llama": LLAMA,
    "qwen3moe": QWEN3MOE,
    "gpt-oss": GPT_OSS,
    "deepseek2": DEEPSEEK2,
    "indexer": INDEXER,
    "gated delta": DELTA,
    "merged gate and up": MERGED_GATE_AND_UP,
    "scaled results": SCALED,
    "scaled products": ALL_SCALED,
    "rescaled down product": replace(QWEN3MOE, architecture="mellum"),
    "llama4": LLAMA4,
    "nemotron_h_moe": NEMOTRON,
    "mamba": FIRST_MAMBA,
    "maple": MAPLE,
    "smallthinker": SMALLTHINKER,
    "grok": GROK,
    "floats": FLOATS,
}

# No embeddings of its own: it looks its tokens up in the head.
CODESHELL = Model(
    "codeshell",
    [biased(PLAIN | feed_forward(256, inputs=["up"]))] * 2,
    {"attention.layer_norm_epsilon": 1e-5},
    gains={"output.weight": 16},
    others={"token_embd.weight": None, "output_norm.bias": (HIDDEN,)},
)


def squares(prefix, *stems):
    return matrices(**{prefix + stem: (HIDDEN, HIDDEN) for stem in stems})


# It scores options, in part by their rows of the head, and never multiplies that.
CLEF_LAYER = norms("cross_attn", "ffn") | squares("cross_attn_", *"qkvo") | feed_forward(HIDDEN, inputs=["up"])
CLEF_SCORER = norms("hidden", "option_summary", "field", "option") | matrices(scorer=(HIDDEN, 4 * HIDDEN))
CLEF_PROJECTIONS = ("memory", "question", "option_question", "global", "option_context", "option_lexical")
CLEF = Model(
    "clef",
    [
        norms("attn", "post_attention")
        | norms("attn_q", "attn_k", width=HEAD)
        | ATTENTION
        | matrices(attn_q=(2 * HEADS * HEAD, HIDDEN))
        | feed_forward(HIDDEN)
    ],
    {"rope.dimension_sections": [11, 11, 10, 0], "full_attention_interval": 1, "attention.layer_norm_epsilon": 1e-5}
    | {"ssm.conv_kernel": 4, "ssm.inner_size": 256, "ssm.state_size": 64, "ssm.time_step_rank": 4, "ssm.group_count": 2}
    | {"decision.routing_block_count": 1, "decision.block_count": 1, "decision.head_count": HEADS}
    | {"decision.type": "clef"},
    {"": "F16"},
    others=prefixed("dec.blk.0.", biased(CLEF_LAYER | {"cross_attn_norm_kv.weight": (HIDDEN,)}))
    | prefixed("dec.blk.1.", biased(CLEF_LAYER | norms("attn") | squares("attn_", *"qkvo")))
    | prefixed(
        "decision.", biased(CLEF_SCORER | matrices(scorer_out=(1, HIDDEN))) | squares("proj_", *CLEF_PROJECTIONS)
    )
    | {"decision.scales": (3,), "token_types.weight": (3, HIDDEN)},
)

# Slices travel in parcels of 4 MiB, and a third of the gates is more. The head is above the 2 MiB that a network asks
# of a dense matrix for each thread, and the attention is below.
LARGE = Model(
    "qwen3moe",
    [QWEN | experts(800, count=32)],
    routing(800, used=8, count=32),
    {"ffn_gate_exps": "F16", "ffn_up_exps": "Q4_K"},
    vocabulary=8009,
)


def of_size(layers, width, count):
    """For hollow files."""
    return Model("qwen3moe", [QWEN | experts(width, count)] * layers, routing(width, used=2, count=count))
