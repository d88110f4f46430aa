"""Every tensor of a quantized matrix is used, and agrees with the others and with the settings."""

import logging.handlers
import shutil

import pytest
import torch
import transformers

import symfuse
from symfuse.transformers import from_pretrained

from . import families
from .families import outputs, random_model
from .jobs import on_pes
from .writers import SCHEMES, change_config, change_tensors, gptq, save_quantized

EXPERT, DENSE = "model.layers.1.mlp.experts.7.up_proj", "model.layers.1.self_attn.o_proj"


def changed(name, change):
    return lambda folder: change_tensors(folder, lambda tensors: {name: change(tensors[name])})


def removed(name):
    return changed(name, lambda _: None)


def added(name, tensor):
    return lambda folder: change_tensors(folder, lambda _: {name: tensor})


def doubled(name, axis):
    return changed(name, lambda tensor: torch.cat([tensor, tensor], axis)), name


def filled(name, value):
    return changed(name, lambda tensor: torch.full(tensor.shape, value).to(tensor.dtype)), name


def stray(name, tensor):
    return added(name, tensor), name


def with_settings(scheme, **changes):
    return lambda folder: change_config(folder, quantization_config=SCHEMES[scheme].settings | changes)


def with_weights(**changes):
    weights = SCHEMES["int4"].settings["config_groups"]["group_0"]["weights"]
    return with_settings("int4", config_groups={"a": {"weights": weights | changes}})


def with_other_groups(folder):
    tensors, _ = gptq(group_size=16).write(f"{EXPERT}.weight", torch.randn(families.INTERMEDIATE, families.HIDDEN))
    change_tensors(folder, lambda _: tensors)


def with_other_groups_by_name(folder):
    with_other_groups(folder)
    with_settings("gptq", dynamic={EXPERT: {"group_size": 16}})(folder)


def as_floats_without_settings(folder):
    change_tensors(folder, lambda tensors: {name: tensor.float() for name, tensor in tensors.items()})
    change_config(folder, quantization_config=None)


ONES, NAN = torch.ones(families.HIDDEN), float("nan")
DAMAGES = {
    "fp8_blocks": [
        (removed(f"{EXPERT}.weight_scale_inv"), f"{EXPERT}.weight is torch.float8_e4m3fn, .* no scales"),
        (removed(f"{DENSE}.weight_scale_inv"), f"{DENSE}.weight is torch.float8_e4m3fn, .* no scales"),
        (changed(f"{EXPERT}.weight_scale_inv", lambda scales: scales.T), r"has shape \[1, 2\], which fits none"),
        (changed(f"{DENSE}.weight_scale_inv", torch.Tensor.long), f"{DENSE}.weight_scale_inv is torch.int64"),
        (as_floats_without_settings, "weight_scale_inv, and symfuse finds no quantization_config"),
        stray(f"{EXPERT}.pre_quant_scale", ONES),
        stray(f"{DENSE}.lora_A.weight", ONES),
        stray(f"{DENSE}.bias", ONES),
        stray("lm_head.pre_quant_scale", ONES),
        stray(f"{EXPERT}.weight_scale", torch.ones(2, 1)),
        stray(f"{EXPERT}.weight_scale_2", torch.tensor(2.0)),
        stray(f"{EXPERT}.weight_zero_point", torch.ones(2, 1)),
        stray(f"{EXPERT}.weight_g_idx", ONES.int()),
        filled(f"{EXPERT}.weight_scale_inv", NAN),
    ],
    "fp8_gptqmodel": [filled(f"{DENSE}.weight_scale_inv", 0)],
    "mxfp4_compressed": [
        doubled(f"{EXPERT}.weight_scale", 0),
        stray(f"{EXPERT}.weight_global_scale", torch.tensor(2.0)),
        filled(f"{EXPERT}.weight_scale", 255),
    ],
    "nvfp4_compressed": [
        (removed(f"{EXPERT}.weight_global_scale"), "neither weight_scale_2 nor weight_global_scale"),
        (changed(f"{DENSE}.weight_global_scale", lambda scale: scale.expand(2)), "2 values for one matrix"),
        doubled(f"{DENSE}.weight_scale", 0),
        stray(f"{EXPERT}.weight_scale_2", torch.tensor(2.0)),
        filled(f"{EXPERT}.weight_scale", NAN),
        filled(f"{EXPERT}.weight_global_scale", 0),
        (changed(f"{EXPERT}.weight_global_scale", torch.Tensor.byte), "weight_global_scale is torch.uint8"),
    ],
    "int4": [
        (removed(f"{EXPERT}.weight_shape"), "no format of compressed-tensors"),
        (changed(f"{EXPERT}.weight_shape", lambda sizes: sizes * torch.tensor([2, 1])), f"{EXPERT}.weight_shape"),
        (changed(f"{EXPERT}.weight_scale", lambda scales: scales[:, :1]), f"{EXPERT}.weight_scale .* fits none"),
        (with_weights(actorder=True), "no g_idx"),
        (with_weights(num_bits=8), "fits none"),
        doubled(f"{EXPERT}.weight_packed", 1),
        stray(f"{EXPERT}.weight_zero_point", torch.zeros(20, 3, dtype=torch.int32)),
        stray(f"{EXPERT}.weight", torch.ones(160, 96)),
    ],
    "int4_zero_points": [
        (removed(f"{DENSE}.weight_zero_point"), "no zero points"),
        doubled(f"{EXPERT}.weight_zero_point", 0),
    ],
    "int4_act_order": [(removed(f"{DENSE}.weight_g_idx"), "no g_idx")],
    "int4_by_module": [(removed(f"{EXPERT}.weight_g_idx"), f"{EXPERT}.weight_packed, but no g_idx")],
    "int8": [stray(f"{EXPERT}.weight_zero_point", torch.ones(160, 1, dtype=torch.int8))],
    "gptq": [
        (removed(f"{EXPERT}.qzeros"), "no qzeros"),
        doubled(f"{EXPERT}.qzeros", 0),
        doubled(f"{EXPERT}.qzeros", 1),
        (lambda folder: change_config(folder, quantization_config=None), "finds no quantization_config"),
        (with_other_groups, f"{EXPERT}.scales .* fits none"),
        (with_other_groups_by_name, "expert 7: .*in model.layers.1.mlp.experts"),
    ],
    "gptq_symmetric": [
        (filled(f"{EXPERT}.qzeros", 0x66666666)[0], f"{EXPERT}.qzeros has a zero point of 7"),
        (filled(f"{DENSE}.qzeros", -0x77777778)[0], f"{DENSE}.qzeros has a zero point of 9"),
    ],
    "gptq_v2_act_order": [
        (removed(f"{EXPERT}.g_idx"), "no g_idx"),
        (changed(f"{DENSE}.g_idx", lambda groups: groups + 1), f"{DENSE}.g_idx"),
    ],
    "awq": [(removed(f"{EXPERT}.qzeros"), "no zero points"), doubled(f"{EXPERT}.qzeros", 1)],
}


@pytest.mark.parametrize("scheme", DAMAGES)
@on_pes(2)
def test_a_damaged_matrix_is_named_on_all_pes(world, scheme, tmp_path):
    """Only PE 1 holds the expert."""
    if world.pe == 0:
        intact, _ = save_quantized(random_model("qwen3_moe"), scheme, tmp_path)
        for index, (damage, _) in enumerate(DAMAGES[scheme]):
            damage(shutil.copytree(intact, tmp_path / str(index)))
    world.barrier()
    for index, (_, message) in enumerate(DAMAGES[scheme]):
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            from_pretrained(tmp_path / str(index), world, batch="own")
    world.barrier()


@on_pes(1)
def test_a_stack_has_no_stray_and_no_shared_tensors(world, tmp_path):
    stack = "model.layers.1.mlp.experts.down_proj"
    for index, (damage, name) in enumerate(
        [
            stray(f"{stack}_pre_quant_scale", ONES),
            (changed(f"{stack}_scales", lambda scales: scales[:1]), f"{stack}_scales"),
            doubled(f"{stack}_scales", 1),
        ]
    ):
        folder, _ = save_quantized(random_model("gpt_oss"), "mxfp4_gpt_oss", tmp_path / str(index))
        damage(folder)
        with pytest.raises(symfuse.InvalidArgumentError, match=name):
            from_pretrained(folder, world)


@on_pes(1)
def test_tensors_that_change_no_weight_are_passed_over_or_reported(world, tmp_path):
    folder, _ = save_quantized(random_model("qwen3_moe"), "fp8_channels", tmp_path)
    reference = outputs(from_pretrained(folder, world))
    harmless = {f"{DENSE}.{name}": torch.ones(()) for name in ("output_scale", "k_scale", "input_global_scale")}
    harmless |= {f"{EXPERT}.bias": torch.zeros(160), f"{EXPERT}.weight_zero_point": torch.zeros(160, 1)}
    unused = {"value_head.weight": ONES, "model.layers.9.self_attn.o_proj.pre_quant_scale": ONES}
    change_tensors(folder, lambda _: harmless | unused)
    transformers.logging.add_handler(log := logging.handlers.BufferingHandler(100))
    assert outputs(from_pretrained(folder, world)).equal(reference)
    report = "".join(record.getMessage() for record in log.buffer)
    assert all(name in report for name in unused), report
    assert report.count("pre_quant_scale") == 1 and DENSE not in report and EXPERT not in report


@on_pes(1)
def test_the_shards_of_a_table_share_its_scale(world, tmp_path):
    original = random_model("qwen4_exp")
    table = next(weight for name, weight in original.named_parameters() if name.endswith("ngram_embedding.weight"))
    table.data = (table.data * 64).to(torch.float8_e4m3fn).float() / 64
    original.save_pretrained(tmp_path)

    def quantize(tensors):
        shards = {name: (shard * 64).to(torch.float8_e4m3fn) for name, shard in tensors.items() if ".shard_" in name}
        assert len(shards) > 1
        return shards | {min(shards).replace("shard_0.weight", "weight_scale"): torch.tensor([1 / 64])}

    change_tensors(tmp_path, quantize)
    change_config(tmp_path, quantization_config=SCHEMES["fp8_blocks"].settings)
    torch.testing.assert_close(outputs(from_pretrained(tmp_path, world)), outputs(original), rtol=0, atol=2e-4)
