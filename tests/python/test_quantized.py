"""Quantized checkpoints, against Transformers' own model with the values that they stand for."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import symfuse
from symfuse.transformers import from_pretrained

from . import models
from .families import outputs, random_model
from .jobs import command, forked, run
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


def with_biases_one_by_one(tensors):
    """gpt-oss as llm-compressor writes it, with gate and up apart."""
    views = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name, stack in ((name, tensor) for name, tensor in tensors.items() if name not in views):
        module, _, weight = name.rpartition(".")
        roles = ["gate_proj", "up_proj"] if weight.startswith("gate_up_proj") else ["down_proj"]
        kind = "bias" if weight.endswith("_bias") else "weight"
        for expert, values in enumerate(stack if kind == "bias" else stack.mT):
            for first, role in enumerate(roles):
                views[f"{module}.{expert}.{role}.{kind}"] = values[first :: len(roles)]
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
    ("int4", "gpt_oss", {"edit": with_biases_one_by_one}),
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
