"""No setting of a quantized checkpoint is passed over, and the ones that writers usually save are accepted."""

import pytest
import torch
import transformers

import symfuse
from symfuse.transformers import from_pretrained

from .families import outputs, random_model
from .jobs import on_pes
from .writers import SCHEMES, change_config, gptqmodel_fp8, save_quantized


def group(**weights):
    settings = SCHEMES["int4"].settings
    return settings | {"config_groups": {"a": {"weights": settings["config_groups"]["group_0"]["weights"] | weights}}}


def transformed(*locations):
    places = [{"location": location, "targets": ["re:.*_proj$"], "inverse": False} for location in locations]
    return group() | {"transform_config": {"config_groups": {"R1": {"type": "hadamard", "apply": places}}}}


def mixed(**layers):
    layers = {name.replace("_", "."): layer for name, layer in layers.items()}
    return {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION", "quantized_layers": layers}


FP8, GPTQ, AWQ = ({"quant_method": method} for method in ("fp8", "gptq", "awq"))
REFUSED = [
    ({"quant_method": "hqq"}, "'hqq', and symfuse reads fp8, .*awq"),
    (FP8 | {"fmt": "e5m2"}, "fmt 'e5m2'"),
    (FP8 | {"format": "float8_e4m3fnuz"}, "format 'float8_e4m3fnuz'"),
    (FP8 | {"scale_fmt": "log2"}, "scale_fmt 'log2'"),
    (FP8 | {"expert_dtype": "int4"}, "expert_dtype 'int4'"),
    (FP8 | {"weight_scale_semantics": "squared"}, "weight_scale_semantics 'squared'"),
    (FP8 | {"quant_algo": "W4A8_AWQ"}, "quant_algo 'W4A8_AWQ'"),
    (GPTQ | {"bits": 3}, "gptq with bits 3, and symfuse reads 4 or 8"),
    (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits 2"),
    (GPTQ | {"dynamic": {".*down_proj": {"format": "gptq_v2"}}}, "one format for all modules"),
    (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
    (GPTQ | {"is_marlin_format": True}, "is_marlin_format True"),
    (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
    (GPTQ | {"adapter": {"name": "lora", "rank": 8}}, "adapter"),
    (AWQ | {"version": "gemv"}, "version 'gemv'"),
    (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
    ({"quant_algo": "FP8", "pre_quant_scale": True}, "pre_quant_scale True"),
    (mixed(layers_0={"quant_algo": "W4A16_AWQ"}), "quantized_layers.layers.0.quant_algo 'W4A16_AWQ'"),
    (group(num_bits=3), "num_bits 3"),
    (group(group_size=8), "group_size 8"),
    (group(type="codebook"), "type 'codebook'"),
    (group(type="float", symmetric=False), "symmetric False"),
    (group() | {"format": "marlin-24"}, "format 'marlin-24'"),
    (group() | {"quantization_status": "calibration"}, "quantization_status 'calibration'"),
    (group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
    (transformed("weight_input", "input"), "transform_config.config_groups.R1.apply"),
    # A key that nobody knows, in each scheme and at each depth.
    *((scheme.settings | {"novel": 1}, "novel 1, .* may change what the weights mean") for scheme in SCHEMES.values()),
    (group(novel="x"), "config_groups.a.weights.novel 'x'"),
    (GPTQ | {"dynamic": {"up": {"novel": "x"}}}, "dynamic.up.novel 'x'"),
    (mixed(layers_0={"quant_algo": "NVFP4", "novel": "x"}), "layers.0.novel 'x'"),
    # Malformed ones.
    (FP8 | {"weight_block_size": [128]}, r"weight_block_size \[128\]"),
    (FP8 | {"weight_block_size": 128}, "weight_block_size 128"),
    (GPTQ | {"sym": "false"}, "sym 'false', and symfuse reads true or false"),
    (GPTQ | {"group_size": "32"}, "group_size '32'"),
    (GPTQ | {"dynamic": ["up"]}, r"dynamic \['up'\]"),
    (GPTQ | {"dynamic": {"(": {}}}, "regular expressions"),
    (group() | {"config_groups": {"W4A16": ["Linear"]}}, "config_groups.W4A16"),
    (group(strategy="block"), "block_structure None"),
    (mixed(layers_0="FP8"), "quantized_layers.layers.0 'FP8'"),
]


@on_pes(1)
def test_an_unknown_setting_is_refused_by_name_from_the_configuration_alone(world, tmp_path):
    random_model("qwen3_moe").config.save_pretrained(tmp_path)
    for settings, message in REFUSED:
        change_config(tmp_path, quantization_config=settings)
        with pytest.raises(symfuse.InvalidArgumentError, match=f"is quantized by .*{message}"):
            from_pretrained(tmp_path, world)


AUTO_ROUND = {"provider": "auto-round", "autoround_version": "0.16.1", "iters": 50, "lr": 0.02, "data_type": "int"}
AUTO_ROUND |= {"nsamples": 512, "enable_minmax_tuning": False, "block_name_to_quantize": "model.layers"}
GPTQMODEL = {"lm_head": False, "pack_dtype": "int32", "meta": {"quantizer": ["gptqmodel:7.7.0"], "mse": 0.0}}
MODELOPT = {"producer": {"name": "modelopt"}, "ignore": ["lm_head"], "kv_cache_scheme": {"num_bits": 8}}
# By the scheme of the tensors: settings that replace or join its own, and mean the same.
SPELLINGS = {
    "fp8_blocks": [
        {"fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"], "activation_scheme": "static"},
        {"weight_per_tensor": False, "act_per_tensor": False, "novel": None},
        transformers.FineGrainedFP8Config().to_dict(),
        MODELOPT | {"quant_method": "modelopt", "quant_algo": "FP8_BLOCK_SCALES", "scale_fmt": None},
        mixed(layers_0={"quant_algo": "FP8_PB_WO"}, mtp_layers_0={"quant_algo": "W4A8_AWQ"}) | {"scale_fmt": None},
    ],
    "int4": [
        transformed("weight_input", "weight_output"),
        {"version": "0.14.1", "sparsity_config": {}, "transform_config": {}, "provider": "auto-round"},
        group(actorder="weight", observer="mse", observer_kwargs={"grid": 100}),
    ],
    "gptq": [
        transformers.GPTQConfig(4, group_size=32, sym=False, dataset="c4", model_seqlen=2048).to_dict(),
        GPTQMODEL | {"method": "gptq", "format": "gptq", "dynamic": {"-:.*gate$": {}, "+:.*up_proj": {"mse": 2.0}}},
        AUTO_ROUND | {"dynamic": {"+:.*mtp.*": {"bits": 2}}},
        {"static_groups": True, "model_file_base_name": "model", "use_exllama": True, "exllama_config": {"version": 1}},
    ],
    "awq": [
        transformers.AwqConfig(group_size=32).to_dict(),
        GPTQMODEL | {"method": "awq", "format": "gemm", "checkpoint_format": "gemm", "desc_act": False},
        AUTO_ROUND | {"sym": False},
        {"backend": "autoawq", "do_fuse": False, "modules_to_not_convert": ["gate"]},
    ],
}


def dequantized_logits(folder):
    return outputs(transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager"))


@pytest.mark.parametrize("scheme", SPELLINGS)
@on_pes(1)
def test_what_writers_usually_save_is_accepted(world, scheme, tmp_path):
    folder, dequantized = save_quantized(random_model("qwen3_moe"), scheme, tmp_path)
    reference = dequantized_logits(dequantized)
    for changes in SPELLINGS[scheme]:
        change_config(folder, quantization_config=SCHEMES[scheme].settings | changes)
        torch.testing.assert_close(outputs(from_pretrained(folder, world)), reference, rtol=0, atol=1e-3)


@pytest.mark.parametrize("scheme", [gptqmodel_fp8("tensor"), gptqmodel_fp8("block", [32, 32])], ids=["tensor", "block"])
@on_pes(1)
def test_scales_that_divide(world, scheme, tmp_path):
    folder, dequantized = save_quantized(random_model("qwen3_moe"), scheme, tmp_path)
    logits = outputs(from_pretrained(folder, world))
    torch.testing.assert_close(logits, dequantized_logits(dequantized), rtol=0, atol=1e-3)


@on_pes(1)
def test_the_checkpoints_settings_outrank_the_callers(world, tmp_path):
    folder, dequantized = save_quantized(random_model("qwen3_moe"), "gptq_v2_act_order", tmp_path)
    reference = dequantized_logits(dequantized)
    for asked in (transformers.GPTQConfig(bits=4, group_size=32), {"quant_method": "gptq", "bits": 8}, None):
        logits = outputs(from_pretrained(folder, world, quantization_config=asked))
        torch.testing.assert_close(logits, reference, rtol=0, atol=1e-3)
    for source, message in [(folder, "is for awq, and the checkpoint is in gptq"), (dequantized, "use quantize")]:
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            from_pretrained(source, world, quantization_config=transformers.AwqConfig())


@on_pes(2)
def test_pes_whose_settings_differ_find_out(world, tmp_path):
    folder, _ = save_quantized(random_model("qwen3_moe"), "gptq", tmp_path / str(world.pe))
    version = ["gptq", "gptq_v2"][world.pe]
    change_config(folder, quantization_config=SCHEMES["gptq"].settings | {"checkpoint_format": version})
    with pytest.raises(symfuse.MismatchError, match="different models: the checkpoint's quantization"):
        from_pretrained(folder, world)
