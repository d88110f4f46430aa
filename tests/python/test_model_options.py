"""`layers`, `placement`, `quantize` and the experts' load, on Transformers' models."""

import pytest
import torch

import symfuse
from symfuse import Placement
from symfuse.transformers import expert_load, from_pretrained, parallelize

from . import families
from .jobs import on_pes, run
from .models import IDS, assert_matches, expected, greedy, random_model
from .test_compile import backends


def error_of(logits, reference):
    return ((logits - reference).norm() / reference.norm()).item()


@pytest.mark.parametrize("batch", ["same", "own"])
@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3"])
@on_pes(3)
def test_all_layers_but_the_routers_leave_pytorch(world, family, batch):
    model = parallelize(random_model(family), world, layers="all", batch=batch)
    assert_matches(model, expected(family))
    left = [name for name, weight in model.named_parameters() if weight.ndim > 1 and weight.numel()]
    assert all(name.endswith(("embed_tokens.weight", "router.weight", "mlp.gate.weight")) for name in left), left
    assert (model.lm_head.weight.shape, model.lm_head.weight.dtype) == ((97, 32), torch.float32)
    with pytest.raises(symfuse.InvalidArgumentError, match=r"needs the values of lm_head\.weight"):
        torch.nn.functional.linear(torch.ones(32), model.lm_head.weight)


@pytest.mark.parametrize("options", [{}, {"quantize": "q4_0", "quantize_activations": True}, {"quantize": "int8"}])
def test_no_placement_and_no_way_in_changes_a_bit(options, tmp_path):
    families.random_model("gpt_oss").save_pretrained(tmp_path)

    def logits(pes, placement=None):
        def body(world):
            loaded = from_pretrained(tmp_path, world, layers="all", placement=placement, **options)
            moved = parallelize(families.random_model("gpt_oss"), world, layers="all", placement=placement, **options)
            return families.outputs(loaded), families.outputs(moved)

        return [result for results in run(pes, body) for result in results]

    first, *others = logits(1) + logits(3) + logits(2, Placement()) + logits(4, Placement.sliced(2))
    others += logits(3, Placement.from_owners([2, 2, 0, 2, 0, 0, 2, 2]))
    assert all(other.equal(first) for other in others)


@pytest.mark.parametrize("quantize", ["q8_0", "q4_0", "fp8"])
@on_pes(2)
def test_quantize_gives_the_logits_of_the_rounded_weights(world, quantize):
    rounded = families.random_model("qwen2_moe")
    for name, weight in rounded.state_dict().items():
        if name.endswith(("_proj", "_proj.weight", "lm_head.weight")):
            weight.copy_(symfuse.Weight(weight).dequantize(quantize))
    reference = families.outputs(rounded)

    def logits(**options):
        return families.outputs(parallelize(families.random_model("qwen2_moe"), world, layers="all", **options))

    assert error_of(logits(), reference) > 1e-3
    assert error_of(logits(quantize=quantize), reference) < 1e-5
    assert (error_of(logits(quantize=quantize, quantize_activations=True), reference) > 1e-3) == (quantize != "fp8")


def with_experts(change, dtype=torch.float32):
    model = families.random_model("qwen3_moe")
    with torch.no_grad():
        change(model.model.layers[0].mlp.experts)
    return model.to(dtype)


def first_experts(model, x):
    ids = torch.arange(2 * len(x)).view(-1, 2) % families.EXPERTS
    return model.model.layers[0].mlp.experts(x.to(model.dtype), ids, torch.full(ids.shape, 0.5)).detach().float()


@on_pes(1)
def test_blocks_of_activations_confine_the_loss_from_outliers(world):
    def shrink(experts):
        experts.gate_up_proj[..., :2] /= 100

    x = torch.randn(16, families.HIDDEN, generator=torch.manual_seed(0))
    x[:, :2] *= 100
    reference = first_experts(with_experts(shrink), x)

    def error(**options):
        return error_of(first_experts(parallelize(with_experts(shrink), world, **options), x), reference)

    narrow = error(quantize="int8", arithmetic="narrow")
    assert error(quantize="q8_0", quantize_activations=True) < 0.8 * narrow
    assert error(quantize="fp8") < 0.3 * narrow
    assert error(quantize="int8") < 0.5 * narrow


@pytest.mark.parametrize("own_gate", [False, True])
@on_pes(1)
def test_intermediates_overflow_fp16_only_in_the_narrow_arithmetic(world, own_gate):
    def enlarge(experts):
        if own_gate:
            experts.act_fn = torch.nn.Softplus()
        experts.gate_up_proj *= 300
        experts.down_proj /= 300

    x = torch.randn(4, families.HIDDEN, generator=torch.manual_seed(0))
    reference = first_experts(with_experts(enlarge), x)

    def result(dtype, **options):
        return first_experts(parallelize(with_experts(enlarge, dtype), world, **options), x)

    assert error_of(result(torch.float16), reference) < 0.003
    assert not result(torch.float16, arithmetic="narrow").isfinite().all()
    assert error_of(result(torch.bfloat16), reference) < 0.02
    assert error_of(result(torch.float16, quantize="q8_0", quantize_activations=True), reference) < 0.05


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(2)
def test_the_load_counts_each_experts_tokens(world, layers):
    routes = random_model("olmoe")(IDS, output_router_logits=True).router_logits
    counts = [logits.topk(2).indices.flatten().bincount(minlength=7).tolist() for logits in routes]
    model = parallelize(random_model("olmoe"), world, layers=layers)
    model(IDS)
    loads = expert_load(model, reset=True)
    assert {name: load.tolist() for name, load in loads.items()} == {
        f"model.layers.{layer}.mlp.experts": load for layer, load in enumerate(counts)
    }
    for _ in range(3):
        model(IDS)
    assert all(load.equal(3 * loads[name]) for name, load in expert_load(model).items())


@on_pes(2)
def test_bad_options_are_refused_before_anything_is_freed(world):
    model = random_model("qwen3_moe")
    for options, message in [
        ({"layers": "dense"}, "layers is 'dense'"),
        ({"quantize_activations": "yes"}, "quantize_activations is 'yes'"),
        ({"placement": "sliced"}, "placement is 'sliced'"),
        ({"placement": Placement.sliced(3)}, "3"),
        ({"placement": Placement.from_owners([0, 1])}, "lists 2 experts, expected 5"),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match=f"PE 1: .*{message}"):
            parallelize(model, world, **options if world.pe else {})
    for options in [{"layers": "all"}, {"quantize": "q8_0"}, {"placement": Placement.sliced()}]:
        with pytest.raises(symfuse.MismatchError, match=next(iter(options))):
            parallelize(model, world, **options if world.pe else {})
    with pytest.raises(symfuse.MismatchError, match="placement"):
        parallelize(model, world, layers="all", placement=[Placement(), None][world.pe])
    assert_matches(parallelize(model, world, layers="all"), expected("qwen3_moe"))


@backends
@pytest.mark.parametrize(("pes", "batch"), [(1, "same"), (2, "same"), (2, "own")])
def test_generation_compiles_with_a_static_cache(pes, batch, backend):
    def body(world):
        model = parallelize(random_model("granitemoe", num_hidden_layers=1), world, layers="all", batch=batch)
        tokens = greedy(model)
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
        assert greedy(model).equal(tokens)

    run(pes, body)


@on_pes(2)
def test_layers_that_share_a_call_still_compute_what_each_is_given(world):
    def logits(model):
        attention = model.model.layers[0].self_attn
        attention.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(1))
        model.model.layers[1].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].neg_())
        x = torch.ones(3, 32)
        attention.q_proj(x)
        return model(IDS).logits, attention.v_proj(x.mul_(2))

    ours = logits(parallelize(random_model("qwen3_moe"), world, layers="all"))
    torch.testing.assert_close(ours, logits(random_model("qwen3_moe")), rtol=0, atol=1e-4)
