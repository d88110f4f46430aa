import gc
import weakref

import pytest
import torch

import symfuse
from symfuse.transformers import parallelize, serve

from .jobs import on_pes, run
from .models import FAMILIES, IDS, assert_matches, expected, greedy, random_model
from .test_compile import backends


def experts_of(model):
    return model.model.layers[-1].mlp.experts


@pytest.mark.parametrize("pes", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_parallel_model_matches_the_original(family, pes):
    reference = expected(family)
    run(pes, lambda world: assert_matches(parallelize(random_model(family), world), reference))


@on_pes(2)
def test_the_originals_are_freed_and_cannot_be_saved(world, tmp_path):
    model, twin = random_model("qwen3_moe"), random_model("qwen3_moe")
    experts_of(twin).config = model.config
    original = weakref.ref(experts_of(model).gate_up_proj.untyped_storage())
    gc.disable()
    assert parallelize(model, world) is model
    assert original() is None
    assert not any(parameter.requires_grad for parameter in model.parameters())
    for part in (model, model.model):
        with pytest.raises(symfuse.Error, match="would lose the weights"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    assert twin(IDS).logits.requires_grad  # A model that shares the configuration is left as it was.


@on_pes(3)
def test_no_token_is_computed_twice(world):
    model = parallelize(random_model("olmoe"), world)
    model(IDS)
    (layer, _), *_ = model._symfuse_batches.layers
    assert world.all_reduce(torch.tensor(layer.stats.rows_per_expert)).sum() == IDS.numel() * 2


@on_pes(2)
def test_other_types(world):
    x, ids, weights = torch.randn(5, 32, generator=torch.manual_seed(1)), IDS[:, :5].T % 5, torch.full((5, 2), 0.5)
    reference = experts_of(random_model("qwen3_moe"))(x, ids, weights)
    for dtype, quantize, tolerance in [
        (torch.bfloat16, None, 0.02),
        (torch.float16, None, 0.002),
        (None, "int8", 0.03),
    ]:
        experts = experts_of(parallelize(random_model("qwen3_moe").to(dtype), world, quantize=quantize))
        for routing in (torch.float64, torch.float32, torch.float16, torch.bfloat16):
            y = experts(x.to(dtype), ids, weights.to(routing))
            assert y.dtype == (dtype or torch.float32)
            assert 1e-5 < (y - reference).norm() / reference.norm() < tolerance


def test_unseeded_sampling_follows_pe_0():
    def sample(model):
        return model.generate(IDS, max_new_tokens=12, do_sample=True, top_k=0, temperature=3.0).tolist()

    def body(world):
        model = parallelize(random_model("qwen3_moe"), world)
        seed = torch.seed()
        generated = sample(model)
        torch.seed()
        return seed, generated, torch.multinomial(model(IDS).logits[0].softmax(-1), 5).tolist()

    seeds, generated, by_hand = zip(*run(3, body), strict=True)
    original = random_model("qwen3_moe")
    torch.manual_seed(seeds[0])
    assert len(set(seeds)) == 3
    assert list(generated) == [sample(original)] * 3
    assert by_hand[0] == by_hand[1] == by_hand[2]


@on_pes(3)
def test_inputs_that_differ_are_an_error_on_all(world):
    model, odd = parallelize(random_model("qwen3_moe"), world), int(world.pe == 2)
    mask = torch.ones_like(IDS)
    mask[0, 0] -= odd
    for call, name in [
        (lambda: model(IDS - odd), "input_ids"),
        (lambda: model.model(input_ids=IDS[:, odd:]), "input_ids"),
        (lambda: model(IDS, attention_mask=mask), "attention_mask"),
        (lambda: greedy(model, IDS - odd), "inputs"),
        (lambda: greedy(model, tokens=3 + odd), "max_new_tokens"),
    ]:
        with pytest.raises(symfuse.MismatchError, match=f"inputs differ: {name} is .* on PE 0, and .* on PE 2"):
            call()
    assert_matches(model, expected("qwen3_moe"))


@on_pes(2)
def test_an_exception_on_one_pe_reaches_the_other(world):
    model = parallelize(random_model("qwen3_moe"), world)
    for module in (model.model.layers[1], model.lm_head):
        kind = ZeroDivisionError if world.pe == 1 else symfuse.InvalidArgumentError
        with (
            module.register_forward_pre_hook(lambda *_: 1 / 0 if world.pe else None),
            pytest.raises(kind, match="zero"),
        ):
            greedy(model)
    with pytest.raises(symfuse.InvalidArgumentError, match="requires a gradient"):
        model(inputs_embeds=torch.ones(1, 1, 32, requires_grad=True))
    assert_matches(model, expected("qwen3_moe"))


@on_pes(3)
def test_own_batches_of_unequal_length(world):
    original = random_model("deepseek_v3")
    model = parallelize(random_model("deepseek_v3"), world, batch="own")
    ids, tokens = IDS[: 1 + world.pe % 2, 2 * world.pe :], [9, 1, 4][world.pe]
    torch.testing.assert_close(model(ids).logits, original(ids).logits, rtol=0, atol=1e-4)
    if world.pe == 1:
        with pytest.raises(IndexError):
            model(ids + 1000)
    for _ in range(world.pe):
        assert greedy(model, ids, tokens).tolist() == greedy(original, ids, tokens).tolist()
    assert greedy(model, ids, tokens).tolist() == greedy(original, ids, tokens).tolist()
    serve(model)


@backends
@pytest.mark.parametrize("batch", ["same", "own"])
@on_pes(2)
def test_a_parallel_model_compiles_to_one_graph(world, batch, backend):
    model = parallelize(random_model("mixtral", num_hidden_layers=1), world, batch=batch)
    compiled = torch.compile(model, fullgraph=True, backend=backend) if world.pe == 0 else model
    torch.testing.assert_close(compiled(IDS).logits, model(IDS).logits)


def changed(change):
    model = random_model("qwen3_moe")
    change(model, experts_of(model))
    return model


REFUSED = [
    (lambda: changed(lambda _, experts: setattr(experts, "_apply_gate", abs)), "layers.1.*an overridden _apply_gate"),
    (lambda: changed(lambda _, experts: setattr(experts, "has_gate", False)), "ungated experts"),
    (lambda: changed(lambda _, experts: setattr(experts, "_is_expert_parallel", True)), "already sharded"),
    (lambda: changed(lambda _, experts: experts.to(torch.float8_e4m3fn)), "already quantized"),
    (lambda: random_model("qwen3_moe", quantization_config={"quant_method": "gptq"}), r"quantized \(gptq\)"),
    (lambda: random_model("qwen3_moe").double(), "in torch.float64"),
    (lambda: random_model("qwen3_moe").to("meta"), "no weights in memory"),
    (lambda: random_model("llama"), "LlamaForCausalLM has no module that uses the experts interface"),
]


@on_pes(2)
def test_what_the_layer_cannot_do_is_refused_on_all_and_nothing_is_lost(world):
    model = random_model("qwen3_moe")
    for make, message in REFUSED:
        with pytest.raises(symfuse.InvalidArgumentError, match=f"parallelize: PE 1: .*{message}"):
            parallelize(make() if world.pe == 1 else model, world)
    with pytest.raises(symfuse.InvalidArgumentError, match="quantize is 'int4'"):
        parallelize(model, world, quantize="int4")
    with pytest.raises(symfuse.MismatchError, match=r"batch='same'.*batch='own'"):
        parallelize(model, world, batch=["same", "own"][world.pe])
    assert_matches(parallelize(model, world), expected("qwen3_moe"))
    with pytest.raises(symfuse.InvalidArgumentError, match="already sharded by symfuse"):
        parallelize(model, world)
