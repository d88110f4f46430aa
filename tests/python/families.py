"""A tiny random model of every MoE family of the installed Transformers, in which every part of an expert matters."""

import copy
import dataclasses
import importlib
import re
from pathlib import Path

import torch
import transformers

_SOURCES = {
    path.parent.name: path
    for path in (Path(transformers.__file__).parent / "models").glob("*/modeling_*.py")
    if path.stem == f"modeling_{path.parent.name}"
}
_OWN_EXPERTS = re.compile(rb"\nclass \w+(Experts|MoE)\(")
ON_THE_INTERFACE = sorted(name for name, path in _SOURCES.items() if b"use_experts_implementation" in path.read_bytes())
FAMILIES = sorted(
    name for name, path in _SOURCES.items() if name in ON_THE_INTERFACE or _OWN_EXPERTS.search(path.read_bytes())
)
# Transformers itself fails to run these. In older releases, Doge's layer hands its MoE block's tuple to dropout.
CANNOT_RUN = set() if b"if self.config.is_moe" in _SOURCES["doge"].read_bytes() else {"doge"}

# Rows of HIDDEN span more than one slice of 64, and no matrix of an expert is square, which would hide a transposition.
HIDDEN, INTERMEDIATE = 96, 160
VOCABULARY, LAYERS, EXPERTS, TOP_K = 128, 3, 8, 2
LIMIT = 1.0  # Gate and up have a deviation of about 1, so a limit clips a good part of them.
IDS = torch.randint(3, VOCABULARY, (2, 7), generator=torch.Generator().manual_seed(0))


def _fields(*rows):
    return {name: value for value, names in rows for name in names.split()}


# A config takes those of these fields that it has. Heads keep their sizes, since the default rotary sections fit them.
_TINY = _fields(
    (VOCABULARY, "vocab_size unpadded_vocab_size vocab_size_per_layer_input"),
    (HIDDEN, "hidden_size d_model text_hidden_size out_hidden_size output_dim adapter_out_dim projector_output_dim"),
    (INTERMEDIATE, "intermediate_size moe_intermediate_size expert_ffn_hidden_size ffn_hidden_size d_ff"),
    (INTERMEDIATE, "encoder_ffn_dim decoder_ffn_dim"),
    (64, "shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size share_expert_dim"),
    (64, "moe_shared_expert_intermediate_size dense_intermediate_size first_dense_intermediate_size"),
    (64, "mlp_only_intermediate_size projection_intermediate_size projection_hidden_dim projector_hidden_size mlp_dim"),
    (128, "moe_hidden_size"),  # Experts that work in a space of their own.
    (LAYERS, "num_hidden_layers n_layers num_layers num_decoder_layers encoder_layers decoder_layers"),
    (EXPERTS, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (TOP_K, "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_top_k moe_k"),
    (2, "n_group num_expert_group"),
    (1, "topk_group first_k_dense_replace num_dense_layers n_shared_experts depth"),
    (2, "num_attention_heads num_key_value_heads num_heads n_heads kv_n_heads o_groups"),
    (2, "encoder_attention_heads decoder_attention_heads swa_num_attention_heads swa_num_key_value_heads"),
    (2, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (32, "q_lora_rank kv_lora_rank o_lora_rank hc_lowrank router_hidden_size downsample_hidden_size"),
    (32, "linear_head_dim linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input"),
    (16, "mamba_d_state ssm_state_size mamba_dt_rank mamba_chunk_size chunk_size num_position_embeddings"),
    (16, "position_embedding_size"),
    (4, "index_n_heads"),
    (False, "use_mamba_kernels"),
    (LIMIT, "swiglu_limit mlp_gate_softcap"),
    (1.5 * LIMIT, "mlp_up_softcap"),
    # The limits differ, so that one taken from the wrong layer or from the shared expert shows.
    ([LIMIT * (1 + layer / 4) for layer in range(LAYERS)], "swiglu_limits expert_swiglu_limit_list"),
    ([2 * LIMIT] * LAYERS, "swiglu_limits_shared share_expert_swiglu_limit_list"),
    (0, "pad_token_id"),
    (1, "bos_token_id"),
    (2, "eos_token_id"),
)

_SPARSE_AFTER_ONE = ["dense"] + ["sparse"] * (LAYERS - 1)
_GEMMA_HEADS = {"head_dim": 16, "global_head_dim": 32}  # Its scores are not scaled, so wide heads amplify rounding.
_OCR = {
    "text_config": {"mlp_layer_types": _SPARSE_AFTER_ONE},
    "vision_config": {"sam_config": {"image_size": 64, "output_channels": 32, "downsample_channels": [32, HIDDEN]}},
}


def _rotary(sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": sections}}


# Where those fields are not enough. A dictionary under the name of a sub-config changes that sub-config.
_CHANGES = {
    "cohere2_moe": {"logit_scale": 1.0},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0}},
    "deepseek_ocr2": _OCR,
    "diffusion_gemma": {"text_config": _GEMMA_HEADS},
    "doge": {"is_moe": True, "num_experts": 16},  # Its experts lie on a square grid.
    "dots3_note": {
        "text_config": {
            f"swa_{name}": _TINY[name]
            for name in ("num_attention_heads", "num_key_value_heads", "q_lora_rank", "kv_lora_rank")
        },
        "vision_config": {"adapter_in_dim": HIDDEN},
        "audio_config": {"adapter_input_size": HIDDEN},
    },
    "ernie4_5_vl_moe": {"text_config": {"moe_intermediate_size": [INTERMEDIATE, 64], **_rotary([8, 8, 8])}},
    "gemma4": {"text_config": {"enable_moe_block": True, **_GEMMA_HEADS}},
    "glm4v_moe": {"text_config": _rotary([4, 4, 4])},
    "granitemoehybrid": {"mamba_n_heads": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "hunyuan_v1_moe": {"head_dim": 32},
    "inkling": {
        "text_config": {"logits_mup_width_multiplier": 1.0},
        "vision_config": {"patch_size": 2},  # Larger patches need SciPy.
        "audio_config": {"n_mel_bins": 4},
    },
    "inkling2_loop": {
        "text_config": {"n_layers_per_attn_res_block": 1, "loop_layer_index_start": 1, "loop_layer_index_end": 2}
    },
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "expert_layer_offset": 0},
    "kolibri1_1": {"num_key_value_heads": 1, "index_num_heads": 2, "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "longcat_flash": {"zero_expert_num": 4},
    "mimo_v2_flash": {"num_key_value_heads": 1},  # Sliding layers have twice as many.
    "muse_spark": {
        "text_config": {"output_multiplier": 1.0},
        "audio_config": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4, "depths": [1] * 4},
    },
    "nemotron_h": {"mamba_num_heads": 8, "mamba_head_dim": 24},
    "nllb_moe": {"encoder_sparse_step": 2, "decoder_sparse_step": 2},
    "qwen3_omni_moe": {"text_config": _rotary([8, 8, 8])},
    "qwen4_exp": {
        "text_config": {
            "ple_layer_ids": [1],
            "ngram_vocab_size_base": 64,
            "split_ngram_parts": 4,
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 256,
            "indexer_budget": 2048,
            "indexer_compress_ratio": 4,
        }
    },
    "step3p7": {"text_config": {"sliding_window": 128}},
    "switch_transformers": {"tie_word_embeddings": False},  # A tied head divides the logits by the root of HIDDEN.
    "unlimited_ocr": _OCR,
    "zaya": {"num_experts_per_tok": 1},  # It allows no more.
}

# Sub-configs that checkpoints have and that the default config may leave out.
_OPTIONAL_PARTS = {
    "diffusion_gemma": {"text_config": "diffusion_gemma_text", "vision_config": "gemma4_vision"},
    "gemma4": {"vision_config": "gemma4_vision"},
}

# With seed 0, a token of these families comes close to a tie between two experts.
_SEEDS = {"mistral_large4": 1, "unlimited_ocr": 1, "inkling": 1}

_ARCHITECTURES = {
    "diffusion_gemma": "DiffusionGemmaForBlockDiffusion",
    "openai_privacy_filter": "OpenAIPrivacyFilterForTokenClassification",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerForConditionalGeneration",  # The whole model has no forward.
}


def _model_class(family):
    """The class that checkpoints name: the whole multimodal model where there is one."""
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    if family in _ARCHITECTURES:
        return getattr(module, _ARCHITECTURES[family])
    names = [
        name for head in ("ForConditionalGeneration", "ForCausalLM") for name in module.__all__ if name.endswith(head)
    ]
    return getattr(module, min(names, key=lambda name: (name.endswith("ForCausalLM"), len(name))))


def _each_kind(kinds):
    """A short list of layers with each kind in its order of appearance, and the last kind repeated to fill it."""
    kinds = list(dict.fromkeys(kinds))
    return (kinds + kinds[-1:] * LAYERS)[:LAYERS]


def _tiny_config(default, changes):
    """A config of the class of `default`. It is built anew, so that what it derives from its sizes follows them."""
    arguments = dict(changes)
    for name in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(default.attribute_map.get(name, name))
        if value is None and name in _OPTIONAL_PARTS.get(default.model_type, {}):
            value = transformers.AutoConfig.for_model(_OPTIONAL_PARTS[default.model_type][name])
        if isinstance(value, transformers.PreTrainedConfig):
            arguments[name] = _tiny_config(value, changes.get(name, {}))
        elif name in ("layer_types", "mlp_layer_types") and value:
            arguments.setdefault(name, _each_kind(value))
        elif name in _TINY and (name, value) != ("q_lora_rank", None):  # No rank means that queries are not factored.
            arguments.setdefault(name, _TINY[name])
    return type(default)(**copy.deepcopy(arguments))  # Configs keep and edit the lists that they are given.


@torch.no_grad()
def _redraw(model):
    """Draws matrices that keep the size of their input, and moves norms and biases off their neutral values."""
    for name, parameter in model.named_parameters():
        if parameter.squeeze().dim() < 2 or "norm" in name.split(".")[-2]:
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
        else:
            inputs = parameter[0].numel() if "conv" in name or parameter.dim() > 3 else parameter.shape[-1]
            parameter.normal_(std=inputs**-0.5)
        if name.endswith("router.scale"):  # Gemma divides its router's input by this, which leaves all scores alike.
            parameter.mul_(HIDDEN**0.5)
    for name, buffer in model.named_buffers():
        if name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(std=0.05)
        elif name.endswith("tid2eid"):  # The table that routes by token id starts with every token on expert 0.
            buffer.copy_(torch.rand(len(buffer), EXPERTS).topk(TOP_K).indices)


@torch.no_grad()
def _reach_fixed_limits(model):
    """Some releases fix the limit of GPT-OSS's gate whatever the config says, so there the activations grow instead."""
    for experts in model.modules():
        if hasattr(experts, "gate_up_proj_bias") and experts.limit > LIMIT:
            experts.gate_up_proj.mul_(experts.limit)
            experts.gate_up_proj_bias.mul_(experts.limit)
            experts.down_proj.div_(experts.limit**2)


def random_model(family):
    """The same fp32 model on every call, with eager experts. The caller's random state is left alone."""
    model_class = _model_class(family)
    config = _tiny_config(model_class.config_class(), _CHANGES.get(family, {}))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = model_class._from_config(config, dtype=torch.float32, experts_implementation="eager")
        torch.manual_seed(_SEEDS.get(family, 0))
        _redraw(model)
    _reach_fixed_limits(model)
    return model.eval()


@torch.no_grad()
def outputs(model):
    """The logits for IDS."""
    ids = IDS.to(model.device)
    inputs = {"input_ids": ids}
    if model.config.is_encoder_decoder or model.config.model_type == "diffusion_gemma":
        inputs["decoder_input_ids"] = ids.flip(1)
    if model.config.model_type == "ernie4_5_vl_moe":
        inputs["moe_mm_token_type_ids"] = (ids % 2).int()  # Sends the odd tokens to its second set of experts.
    return model(**inputs).logits
