"""Quantized checkpoints, against Transformers' own model with the values that they stand for."""

import json
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import symfuse
from symfuse.transformers import from_pretrained

from . import models
from .families import outputs, random_model
from .jobs import command, forked, on_pes, run
from .test_loading import process_figure
from .writers import SCHEMES, save_quantized


def one_by_one(tensors):
    """Llama 4's stacks as quantizers write them: a linear layer for each expert."""
    views = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, stack in ((name, tensor) for name, tensor in tensors.items() if name not in views):
        module, _, weight = name.rpartition(".")
        roles = ["gate_proj", "up_proj"] if weight == "gate_up_proj" else ["down_proj"]
        for expert, matrix in enumerate(stack.mT):
            for role, rows in zip(roles, matrix.chunk(len(roles)), strict=True):
                views[f"{module}.{expert}.{role}.weight"] = rows
    return views


# Each scheme in a family that ships in it, or else in one with shared experts and biases; then the other layouts.
FAMILY = {"mxfp4_gpt_oss": "gpt_oss", "mxfp4_deepseek_v4": "deepseek_v4", "fp8_stacks": "qwen3_vl_moe"}
FAMILY |= {"nvfp4_llama4": "llama4"}
CASES = [
    *((scheme, FAMILY.get(scheme, "qwen2_moe"), {}) for scheme in SCHEMES if scheme != "nvfp4_stacks"),
    ("nvfp4_stacks", "qwen3_moe", {"save_original_format": False}),
    ("fp8_blocks", "deepseek_v3", {}),
    ("fp8_stacks", "qwen3_moe", {"save_original_format": False}),
    ("mxfp8", "minimax_m3_vl", {}),
    ("nvfp4_compressed", "nemotron_h", {}),
    ("int4", "llama4", {"edit": one_by_one}),
    ("gptq", "mixtral", {}),
    ("awq", "jamba", {}),
]


@pytest.mark.parametrize(("scheme", "family", "options"), CASES, ids=[f"{case[0]}-{case[1]}" for case in CASES])
def test_a_checkpoint_gives_the_dequantized_logits_and_the_same_bits_anywhere(scheme, family, options, tmp_path):
    original = random_model(family)
    quantized, dequantized = save_quantized(original, scheme, tmp_path, **options)

    def logits(pes, **options):
        return run(pes, lambda world: outputs(from_pretrained(quantized, world, **options)))

    (reference,) = forked(
        1, lambda _: outputs(type(original).from_pretrained(dequantized, experts_implementation="eager"))
    )
    assert (reference - outputs(original)).abs().max() > 3e-3
    (whole,), sliced = logits(1), logits(2, layers="all")
    for result in (whole, *sliced):
        torch.testing.assert_close(result, reference, rtol=0, atol=1e-3)
    assert all(result.equal(whole) for result in logits(3, placement=symfuse.Placement.sliced()))


def test_no_quantization_package_is_imported(tmp_path):
    quantized, _ = save_quantized(random_model("qwen3_moe"), "int4", tmp_path)
    program = """
import sys
sys.modules["compressed_tensors"] = None
import symfuse.transformers, torch
model = symfuse.transformers.from_pretrained(sys.argv[1], symfuse.init())
print(model.dtype, *model(torch.tensor([[5, 6]])).logits.shape)
"""
    assert command(sys.executable, "-c", program, quantized).split() == ["torch.float32", "1", "2", "128"]


@pytest.mark.parametrize("layers", ["experts", "all"])
@pytest.mark.parametrize("scheme", ["int4", "awq", "fp8_blocks"])
def test_a_pe_reads_and_holds_only_its_share(scheme, layers, tmp_path):
    count = 6

    def save(_):
        sizes = {"hidden_size": 512, "moe_intermediate_size": 512, "head_dim": 256, "num_hidden_layers": count}
        save_quantized(models.random_model("qwen3_moe", num_experts=16, **sizes), scheme, tmp_path / "large")
        save_quantized(random_model("qwen3_moe"), scheme, tmp_path / "small")
        tensors = load_file(tmp_path / "large/quantized/model.safetensors")
        spread = [name for name in tensors if ".experts." in name or (layers == "all" and "_proj." in name)]
        return sum(tensor.nbytes for tensor in tensors.values()), sum(tensors[name].nbytes for name in spread)

    def load(world):
        from_pretrained(tmp_path / "small/quantized", world, layers=layers)  # Imports are not the model's memory.
        Path("/proc/self/clear_refs").write_text("5")
        memory, read = process_figure("status", "VmRSS"), process_figure("io", "rchar")
        from_pretrained(tmp_path / "large/quantized", world, layers=layers)
        return 1024 * (process_figure("status", "VmHWM") - memory), process_figure("io", "rchar") - read

    ((total, spread),) = forked(1, save)
    held = total - spread / 2
    for peak, read in run(2, load):
        assert 0.8 * held < peak < 1.1 * (held + total / count)
        assert read < 1.05 * held


def group(**weights):
    settings = SCHEMES["int4"].settings
    return settings | {"config_groups": {"a": {"weights": settings["config_groups"]["group_0"]["weights"] | weights}}}


UNKNOWN = [
    ({"quant_method": "hqq"}, "'hqq', and symfuse reads fp8, .*awq"),
    ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
    ({"quant_method": "gptq", "bits": 3}, "gptq with bits 3, and symfuse reads 4 or 8"),
    ({"quant_method": "gptq", "dynamic": {"+:.*down_proj": {"bits": 2}}}, "bits 2"),
    ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
    ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
    ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'nvfp4_awq'"),
    (group(num_bits=3), "num_bits 3"),
    (group(group_size=8), "group_size 8"),
    (group() | {"format": "marlin-24"}, "format 'marlin-24'"),
    (group() | {"quantization_status": "calibration"}, "quantization_status 'calibration'"),
    (group() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
]


@on_pes(1)
def test_an_unknown_scheme_is_refused_by_name_from_the_configuration_alone(world, tmp_path):
    config = random_model("qwen3_moe").config.to_dict()
    for settings, message in UNKNOWN:
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
        with pytest.raises(symfuse.InvalidArgumentError, match=f"is quantized by .*{message}"):
            from_pretrained(tmp_path, world)


EXPERT, DENSE = "model.layers.1.mlp.experts.7.up_proj", "model.layers.1.self_attn.o_proj"
DAMAGES = [
    ("fp8_blocks", f"{EXPERT}.weight_scale_inv", None, f"{EXPERT}.weight is torch.float8_e4m3fn, .* no scales"),
    ("fp8_blocks", f"{DENSE}.weight_scale_inv", None, f"{DENSE}.weight is torch.float8_e4m3fn, .* no scales"),
    ("fp8_blocks", f"{EXPERT}.weight_scale_inv", lambda scales: scales.T, r"has shape \[1, 2\], which fits none"),
    ("fp8_blocks", f"{DENSE}.weight_scale_inv", lambda scales: scales.long(), "scales is int64"),
    ("nvfp4_compressed", f"{EXPERT}.weight_global_scale", None, "neither weight_scale_2 nor weight_global_scale"),
    ("int4_zero_points", f"{DENSE}.weight_zero_point", None, "no zero points"),
    ("int4", f"{EXPERT}.weight_shape", None, "no format of compressed-tensors"),
    ("int4_act_order", f"{DENSE}.weight_g_idx", None, "no g_idx"),
    ("nvfp4_compressed", f"{DENSE}.weight_global_scale", lambda scale: scale.expand(2), "2 values for one matrix"),
    ("gptq", f"{EXPERT}.qzeros", None, "no qzeros"),
    ("awq", f"{EXPERT}.qzeros", None, "no zero points"),
    ("gptq_v2_act_order", f"{EXPERT}.g_idx", None, "no g_idx"),
    ("gptq_v2_act_order", f"{DENSE}.g_idx", lambda groups: groups + 1, "group_index"),
]


@pytest.mark.parametrize(("scheme", "name", "change", "message"), DAMAGES)
@on_pes(2)
def test_a_damaged_matrix_on_one_pe_is_named_on_all(world, scheme, name, change, message, tmp_path):
    folder, _ = save_quantized(random_model("qwen3_moe"), scheme, tmp_path / str(world.pe))
    if world.pe == 1:
        tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
        tensor = tensors.pop(name)
        save_file(tensors | ({name: change(tensor).contiguous()} if change else {}), folder / "model.safetensors")
    with pytest.raises(symfuse.InvalidArgumentError, match=f"PE 1: .*{message}"):
        from_pretrained(folder, world, batch="own")
    world.barrier()
