"""What the back end computes."""

from dataclasses import replace

import numpy as np
import pytest

from .driver import PASSES, each_of
from .models import ARCHITECTURES, DEEPSEEK2, EXPERT_STEMS, EXPERTS, GPT_OSS, LARGE, LLAMA, QWEN3MOE
from .tolerance import MOST_TIMES_STOCK, assert_same_bits, assert_within_rounding, times_stock_error

MOE_ARCHITECTURES = {name: model for name, model in ARCHITECTURES.items() if model.named("ffn_down_exps")}


@each_of(ARCHITECTURES)
def test_an_architecture_gives_the_stock_logits_on_our_kernels(driver, stock, model):
    run = driver(model)
    assert_within_rounding(run.logits, stock, model)
    assert run.trace.calls("moe") == dict.fromkeys(model.named("ffn_down_exps"), PASSES)
    dense = run.trace.calls("linear")
    for name in model.named("attn_output", "ffn_down", "ffn_down_shexp", "ssm_out", model.head):
        assert dense[name] == PASSES, name


@pytest.mark.parametrize(
    "types", ["IQ1_S IQ1_M IQ2_XXS", "IQ2_XS IQ2_S IQ3_XXS", "IQ3_S TQ1_0 TQ2_0", "Q1_0 Q2_0 F8_E4M3"]
)
def test_experts_of_few_bits_give_the_stock_logits_on_our_kernels(driver, stock, types):
    model = replace(QWEN3MOE, types=QWEN3MOE.types | dict(zip(EXPERT_STEMS, types.split(), strict=True)))
    run = driver(model)
    assert_within_rounding(run.logits, stock, model)
    assert run.trace.calls("moe") == dict.fromkeys(model.named("ffn_down_exps"), PASSES)
    assert_same_bits(driver(model, pes=3).logits, run.logits)


@each_of({"rotated": LLAMA, "with norms": QWEN3MOE, "with biases": GPT_OSS})
def test_q_k_and_v_are_one_call(driver, model):
    calls = driver(model).trace.calls("linear")
    assert sum(calls[f"blk.0.attn_{part}.weight"] for part in "qkv") == PASSES


@each_of(MOE_ARCHITECTURES)
def test_the_tolerance_notices_experts_that_are_off_by_a_fifth(stock, model):
    factors = np.resize([0.8, 1.2], (EXPERTS, 1, 1))  # A norm after the experts would undo a factor that all share.
    wrong = model.amplified({"ffn_down_exps.weight": factors})
    assert times_stock_error(stock.logits(wrong), stock, model) > MOST_TIMES_STOCK


@each_of(ARCHITECTURES | {"large": LARGE})
def test_any_number_of_pes_and_threads_gives_the_same_bits(driver, model):
    alone = driver(model)
    assert_same_bits(driver(model, "--threads", 2).logits, alone.logits)
    for pes in (2, 3):
        run = driver(model, "--threads", 4, pes=pes)
        assert_same_bits(run.logits, alone.logits)
        assert run.trace.calls("moe", pe=pes - 1) == alone.trace.calls("moe")
        assert run.trace.calls("linear", pe=pes - 1)[f"{model.head}.weight"] == PASSES


@each_of({"llama": LLAMA, "gpt-oss": GPT_OSS, "deepseek2": DEEPSEEK2, "large": LARGE})
def test_the_network_transport_gives_the_same_bits(driver, model):
    alone = driver(model)
    run = driver(model, pes=3, env={"SYMFUSE_TRANSPORT": "tls"})
    assert_same_bits(run.logits, alone.logits)
    assert run.trace.calls("moe", pe=2) == alone.trace.calls("moe")


@pytest.mark.parametrize("flags", [[], ["--every-node"]], ids=["fused", "one node at a time"])
def test_a_prompt_that_outgrows_the_workspace_gives_the_same_bits(driver, flags):
    tokens = np.random.default_rng(1).integers(0, 300, 500)
    run = driver(LARGE, *flags, tokens=tokens, pes=3, env={"SYMFUSE_WORKSPACE": "2M"})
    assert_same_bits(run.logits, driver(LARGE, *flags, tokens=tokens).logits)


@each_of(MOE_ARCHITECTURES)
def test_products_with_experts_also_run_one_node_at_a_time(driver, stock, model):
    alone = driver(model, "--every-node")
    assert_within_rounding(alone.logits, stock, model)
    assert not alone.trace.calls("moe")
    assert alone.trace.events("grouped product")
    assert_same_bits(driver(model, "--every-node", pes=3).logits, alone.logits)


def test_lone_products_with_experts_cross_the_network_transport(driver):
    run = driver(QWEN3MOE, "--every-node", pes=2, env={"SYMFUSE_TRANSPORT": "tls"})
    assert_same_bits(run.logits, driver(QWEN3MOE, "--every-node").logits)
