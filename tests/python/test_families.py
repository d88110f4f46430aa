"""Every MoE family of the installed Transformers, against its own eager code."""

from unittest import mock

import pytest
import torch

import symfuse
from symfuse.transformers import expert_load, from_pretrained, parallelize
from symfuse.transformers._experts import Experts, is_experts

from .families import CANNOT_RUN, EXPERTS, FAMILIES, IDS, ON_THE_INTERFACE, TOP_K, outputs, random_model
from .jobs import on_pes, run

SUPPORTED = sorted({*ON_THE_INTERFACE, "llama4"})
REFUSED = {"dbrx", "doge", "jetmoe", "nllb_moe", "switch_transformers"}
ON_THE_INTERFACE_SINCE_5_18 = {"aria", "longcat_flash", "step3p7"}
# These have a gate of their own, or a norm after each expert.
UNFUSED = {"bailing_hybrid", "ergo", "inkling2", "inkling2_loop", "muse_spark", "step3p7"}


def is_fused(model):
    return all(isinstance(layer, symfuse.MoeLayer) for layer, _ in model._symfuse_batches.layers)


@pytest.mark.parametrize("family", SUPPORTED)
def test_a_family_matches_by_both_ways_in(family, tmp_path):
    original = random_model(family)
    original.save_pretrained(tmp_path)
    reference = outputs(original)

    def body(world):
        converted = parallelize(original, world)
        with mock.patch.object(Experts, "in_memory", side_effect=AssertionError("all experts were read")):
            loaded = from_pretrained(tmp_path, world, layers="all")
        for model in (converted, loaded):
            model.tie_weights()
            torch.testing.assert_close(outputs(model), reference, rtol=0, atol=2e-4)
            assert any(load.any() for load in expert_load(model).values())
            assert is_fused(model) == (family not in UNFUSED)

    run(2, body)


@on_pes(1)
def test_the_families_with_gates_of_their_own_run_in_fp16(world):
    for family in sorted(UNFUSED.intersection(SUPPORTED)):
        model = random_model(family)
        experts = next(module for module in model.modules() if is_experts(module))
        x = torch.randn(3, Experts("experts", experts).hidden_size, generator=torch.manual_seed(0))
        ids, weights = torch.arange(6).view(3, 2) % EXPERTS, torch.full((3, 2), 0.5)
        reference = experts(x, ids, weights).detach()
        parallelize(model.half(), world)
        result = experts(x.half(), ids, weights.half())
        assert result.dtype == torch.float16
        assert (result - reference).norm() < 0.003 * reference.norm(), family


@on_pes(1)
def test_the_other_families_are_refused_by_name(world, tmp_path):
    others = set(FAMILIES) - set(SUPPORTED)
    assert others - ON_THE_INTERFACE_SINCE_5_18 == REFUSED
    for family in others - CANNOT_RUN:
        model = random_model(family)
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(tmp_path)
        message = f"{type(model).__name__} has no module .* this {model.config.model_type} model"
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            parallelize(model, world)
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            from_pretrained(tmp_path, world)


def with_gate(gate):
    model = random_model("qwen3_moe")
    model.set_experts_implementation("batched_mm")  # The eager code has its gate written out.
    for layer in model.model.layers:
        layer.mlp.experts._apply_gate = lambda joined: gate(*joined.chunk(2, -1))
    return model


silu, gelu = torch.nn.functional.silu, torch.nn.functional.gelu
GATES = {
    "silu by hand": (lambda g, u: u * g / (1 + (-g).exp()), True),
    "gelu": (lambda g, u: gelu(g) * u, True),
    "limited relu": (lambda g, u: g.clamp(0, 0.3) * u.clamp(-0.3, 0.3), True),
    "gpt-oss without a limit": (lambda g, u: g * (0.9 * g).sigmoid() * (u + 1), True),
    "swapped": (lambda g, u: silu(u) * g, False),
    "scaled": (lambda g, u: 1.001 * silu(g) * u, False),
    "a limit on one side": (lambda g, u: silu(g.clamp(max=1)) * u.clamp(max=1), False),
    "a limit far out": (lambda g, u: (silu(g) * u).clamp(max=30000), False),
    "across the row": (lambda g, u: g.softmax(-1) * u * 20, False),
    "by channel": (lambda g, u: silu(g) * u * (torch.arange(g.shape[-1]) != 70), False),
}


@pytest.mark.parametrize("name", GATES)
@on_pes(3)
def test_a_gate_is_known_by_what_it_computes(world, name):
    gate, fused = GATES[name]
    model = parallelize(with_gate(gate), world, placement=symfuse.Placement.sliced())
    assert is_fused(model) == fused
    torch.testing.assert_close(outputs(model), outputs(with_gate(gate)), rtol=0, atol=2e-4)


@on_pes(3)
def test_unfused_experts_with_own_batches_and_a_pe_that_holds_none(world):
    gate = GATES["swapped"][0]
    placement = symfuse.Placement.from_owners([2, 0] * (EXPERTS // 2))
    model = parallelize(with_gate(gate), world, batch="own", placement=placement)
    ids = IDS[:, world.pe :]
    torch.testing.assert_close(model(ids).logits, with_gate(gate)(ids).logits, rtol=0, atol=2e-4)
    assert [int(load.sum()) for load in expert_load(model).values()] == [ids.numel() * TOP_K] * 3
