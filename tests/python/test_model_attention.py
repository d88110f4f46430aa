"""`attn_implementation="symfuse"`, against Transformers' own attention."""

import json

import pytest
import torch
import transformers

import symfuse
from symfuse.transformers import from_pretrained, parallelize

from . import families
from .jobs import forked, on_pes, run
from .models import IDS, greedy, random_model

# A window with sinks, a soft cap, values of another size than the keys, and grouped heads.
VARIANTS = {
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 4, "head_dim": 8},
    "gemma2": {"attn_logit_softcapping": 0.5, "sliding_window": 4, "head_dim": 8},
    "deepseek_v3": {},
    "qwen3_moe": {"num_key_value_heads": 1},
    "bloom": {},  # It takes the name, and runs attention of its own on the masks that are made for it.
}
PADDING = (torch.arange(IDS.shape[1]) >= torch.tensor([[0], [3]])).long()


def behaviour(model):
    def generate(**options):
        return model.generate(IDS, max_new_tokens=6, do_sample=False, **options)

    with torch.no_grad():
        cache = model(IDS[:, :3]).past_key_values
        return {
            "whole": model(IDS).logits,
            "continued": model(IDS[:, 3:], past_key_values=cache).logits,
            "padded": model(IDS, attention_mask=PADDING).logits[PADDING == 1],
            "generated": generate(attention_mask=PADDING),
            "static": generate(attention_mask=torch.ones_like(IDS), cache_implementation="static"),
            "weights": model(IDS, output_attentions=True).attentions,
        }


@pytest.mark.parametrize("family", VARIANTS)
@on_pes(1)
def test_any_model_may_ask_for_it_by_name(world, family, tmp_path):
    random_model(family, **VARIANTS[family]).save_pretrained(tmp_path)
    eager, ours = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
        for name in ("eager", "symfuse")
    )
    torch.testing.assert_close(behaviour(ours), behaviour(eager), rtol=0, atol=1e-4)


@on_pes(1)
def test_a_model_in_float64_keeps_its_type(world):
    model = random_model("gemma2", **VARIANTS["gemma2"]).double().requires_grad_(False)
    model.set_attn_implementation("eager")
    reference = model(IDS).logits
    model.set_attn_implementation("symfuse")
    torch.testing.assert_close(model(IDS).logits, reference, rtol=0, atol=1e-4)


# An indexer's selection, a position bias, a sink for each query, and code that is written for eager attention's masks.
@pytest.mark.parametrize(
    "family", sorted({"deepseek_v32", "inkling", "inkling2", "deepseek_v4", "nllb_moe"} & set(families.FAMILIES))
)
@on_pes(1)
def test_models_that_do_more_around_it_keep_their_results(world, family):
    model = families.random_model(family)
    reference = families.outputs(model)
    model.set_attn_implementation("symfuse")
    torch.testing.assert_close(families.outputs(model), reference, rtol=0, atol=2e-4)


@pytest.mark.parametrize("kept", [1, 3])
@pytest.mark.parametrize("static", [False, True])
@on_pes(1)
def test_layers_that_run_only_the_last_tokens_see_the_whole_prompt(world, static, kept):
    """Those of Gemma 4 that share an earlier layer's keys and values."""
    shared = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    }
    small = {"head_dim": 8, "global_head_dim": 8, "vocab_size_per_layer_input": 97, "hidden_size_per_layer_input": 8}
    model = random_model("gemma4_text", **shared, **small).requires_grad_(False)
    reference = model(IDS).logits[:, -kept:]
    model.set_attn_implementation("symfuse")
    cache = transformers.StaticCache(model.config, max_cache_len=20) if static else None
    logits = model(IDS, past_key_values=cache, logits_to_keep=kept).logits
    torch.testing.assert_close(logits, reference, rtol=0, atol=1e-4)


def calls_of_attention(trace):
    return sum(event["name"] == "attention" for event in json.loads(trace.read_text())["traceEvents"])


@pytest.mark.skipif(not symfuse.machine_info().isa.startswith("avx"), reason="elsewhere it stays PyTorch's")
@pytest.mark.parametrize(
    ("options", "calls"),
    [
        ({"layers": "all"}, 16),
        ({"layers": "all", "batch": "own"}, 16),
        ({"attn_implementation": "symfuse"}, 16),
        ({"layers": "all", "attn_implementation": "sdpa"}, 0),
        ({}, 0),
    ],
)
def test_all_layers_include_it_unless_another_is_named(tmp_path, options, calls):
    model = random_model("qwen3_moe", num_key_value_heads=1)
    model.save_pretrained(tmp_path)
    ids = torch.randint(1, 97, (1, 300), generator=torch.Generator().manual_seed(0))
    reference = greedy(model, ids).tolist()
    results = run(
        2, lambda world: greedy(from_pretrained(tmp_path, world, **options), ids).tolist(), trace=tmp_path / "trace"
    )
    assert results == [reference] * 2
    assert calls_of_attention(tmp_path / "trace") == 2 * calls


@on_pes(2)
def test_pes_whose_hidden_states_differ_each_get_their_own(world):
    def load():
        model = random_model("qwen3_moe")
        model.set_attn_implementation("symfuse")
        model.model.embed_tokens.register_forward_hook(lambda _module, _ids, x: x + world.pe)
        return model

    with torch.no_grad():
        reference = load()(IDS).logits
    with pytest.warns(UserWarning, match="hidden states differ"):
        torch.testing.assert_close(parallelize(load(), world)(IDS).logits, reference, rtol=0, atol=1e-4)


@pytest.mark.parametrize("queries", [1, 12])
@on_pes(2)
def test_caches_that_differ_in_old_positions_are_not_mixed(world, queries):
    ids = torch.randint(1, 97, (1, 300 + queries), generator=torch.Generator().manual_seed(0))

    def continued(model):
        model.set_attn_implementation("symfuse")
        cache = model(ids[:, :300]).past_key_values
        cache.layers[0].values[:, :, :200] *= 1 - 2 * world.pe
        return model(ids[:, 300:], past_key_values=cache).logits

    reference = continued(random_model("qwen3_moe").requires_grad_(False))
    with pytest.warns(UserWarning, match="hidden states differ"):
        torch.testing.assert_close(
            continued(parallelize(random_model("qwen3_moe"), world)), reference, rtol=0, atol=1e-4
        )


@on_pes(1)
def test_the_weights_are_there_if_the_configuration_asks_for_them(world):
    model = random_model("gpt_oss", output_attentions=True, **VARIANTS["gpt_oss"]).requires_grad_(False)
    reference = model(IDS).attentions
    torch.testing.assert_close(parallelize(model, world, layers="all")(IDS).attentions, reference, rtol=0, atol=1e-4)


@on_pes(1)
def test_a_forked_child_can_run_the_model(world):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    model = random_model("qwen3_moe")
    model.set_attn_implementation("symfuse")
    tokens = greedy(model).tolist()
    assert forked(1, lambda _: greedy(model).tolist()) == [tokens]


@on_pes(1)
def test_dropout_and_gradients_are_refused(world):
    model = random_model("qwen3_moe", attention_dropout=0.1)
    model.set_attn_implementation("symfuse")
    with pytest.raises(symfuse.InvalidArgumentError, match="query requires a gradient"):
        model(IDS)
    with torch.no_grad(), pytest.raises(symfuse.InvalidArgumentError, match=r"dropout is 0\.1"):
        model.train()(IDS)
