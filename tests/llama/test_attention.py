"""Attention and the rest of the graph at contexts past one batch, and the flags that take them from symfuse."""

from dataclasses import replace

import numpy as np
import pytest

from .driver import LONG, PASSES, SINGLES, each_of, memory_of, start_up_lines, workers_of
from .models import ARCHITECTURES, ATTENTION, DELTA, GPT_OSS, HIDDEN, INDEXER, LLAMA, QWEN3MOE, Model, matrices, norms
from .tolerance import MOST_TIMES_STOCK, assert_same_bits, assert_within_rounding, errors_by_token

# llama.cpp turns flash attention off for Grok.
WITH_FLASH = {name: model for name, model in ARCHITECTURES.items() if name != "grok"}
KINDS = {name: WITH_FLASH[name] for name in ("qwen3moe", "gpt-oss", "deepseek2", "indexer", "gated delta")}
SLOW = "so ggml runs attention and the small steps"


def assert_as_close_as_stock(driver, stock, model, *flags):
    """The weights are floats, so that their rounding does not hide attention's. An indexer's choice may tip."""
    run = driver(stock.path(model, True), *flags, tokens=LONG, pes=2)
    exact = stock.exact(model, tokens=LONG)
    ours, theirs = (
        np.quantile(errors_by_token(logits, exact), 0.75 if model is INDEXER else 1)
        for logits in (run.logits, stock.logits(model, *flags, tokens=LONG, dequantized=True))
    )
    assert ours <= MOST_TIMES_STOCK * theirs < 0.3
    assert run.trace.events("attention", pe=1)
    assert SLOW not in run.err


@each_of(KINDS | {"chunks": WITH_FLASH["llama4"]})
def test_a_long_context_is_as_close_to_fp32_as_in_llama_cpp(driver, stock, model):
    assert_as_close_as_stock(driver, stock, model)


@pytest.mark.parametrize("cache", ["bf16", "q8_0"])
def test_so_it_is_with_another_type_of_cache(driver, stock, cache):
    assert_as_close_as_stock(driver, stock, QWEN3MOE, "--cache", cache)


@each_of(WITH_FLASH)
def test_the_bits_depend_neither_on_the_batches_nor_on_the_pes(driver, model):
    expected = driver(model, tokens=LONG).logits
    assert_same_bits(driver(model, "--ubatch", 97, tokens=LONG, pes=3).logits, expected)
    assert_same_bits(driver(model, "--ubatch", 5, "--threads", 2, tokens=LONG).logits, expected)


@each_of(KINDS)
def test_drafts_that_are_taken_back_leave_no_trace(driver, model):
    expected = driver(model).logits
    run = driver(model, "--drafts", 3, pes=2)
    assert_same_bits(run.logits, expected)
    assert bool(run.trace.events("gated delta", pe=1)) == (model is DELTA)


@pytest.mark.parametrize("cache", ["q8_0", "q4_0"])
def test_nor_do_they_with_a_quantized_cache(driver, cache):
    expected = driver(GPT_OSS, "--cache", cache, "--ubatch", 1, tokens=LONG).logits
    assert_same_bits(driver(GPT_OSS, "--cache", cache, tokens=LONG, pes=3).logits, expected)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--no-flash"], "flash attention is off"),
        (["--cpu-cache"], "the cache is not offloaded"),
        (["--cache", "q5_0"], "symfuse has no cache of q5_0"),
        (["--layers", 0], "No layer is offloaded to symfuse"),
        (["--no-devices"], "No layer is offloaded to symfuse"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
@each_of({"gpt-oss": GPT_OSS, "gated delta": DELTA})
def test_a_flag_that_leaves_attention_to_ggml_is_right_and_says_what_it_costs(driver, stock, model, flags, reason):
    run = driver(model, *flags, pes=2)
    assert_within_rounding(run.logits, stock, model, *flags)
    assert run.err.count(f"{reason}, {SLOW}") == 1
    assert not run.trace.events("attention")
    assert run.trace.calls("moe", pe=1) == dict.fromkeys(model.named("ffn_down_exps"), PASSES)


@pytest.mark.parametrize(("flags", "layers"), [(["--layers", 2], 1), (["--cpu-moe"], 2)], ids=["-ngl", "--cpu-moe"])
def test_a_model_may_be_offloaded_in_part(driver, stock, flags, layers):
    run = driver(GPT_OSS, *flags, pes=2)
    assert_within_rounding(run.logits, stock, GPT_OSS)
    assert list(run.trace.calls("attention").values()) == [PASSES] * layers
    assert run.trace.calls("moe", pe=1) == dict.fromkeys(GPT_OSS.named("ffn_down_exps"), PASSES)


def test_an_indexer_may_be_cut_off_from_its_cache_by_a_matrix_that_stays_with_ggml(driver):
    options = {"tokens": LONG, "env": {"SYMFUSE_LLAMA_SKIP": "proj"}}
    assert_same_bits(driver(INDEXER, pes=2, **options).logits, driver(INDEXER, **options).logits)


def test_a_callback_may_cut_attention_off_from_its_stores(driver, stock):
    run = driver(stock.path(GPT_OSS, True), "--every-node", tokens=LONG, pes=2)
    assert errors_by_token(run.logits, stock.exact(GPT_OSS, tokens=LONG)).max() < 0.005
    assert run.trace.events("attention", pe=1)


def test_alibi_stays_with_ggml(driver, stock):
    model = replace(LLAMA, architecture="refact")
    run = driver(model, pes=2)
    assert_within_rounding(run.logits, stock, model)
    assert f"the model has ALiBi, {SLOW}" in run.err


def events_in_last_token(driver, layers, name):
    """On the worker of two PEs. Its 512 experts make the router worth slicing."""
    layer = QWEN3MOE.layers[0] | matrices(ffn_gate_inp=(512, HIDDEN), ffn_down_exps=(512, HIDDEN, 32))
    layer |= matrices(ffn_gate_exps=(512, 32, HIDDEN), ffn_up_exps=(512, 32, HIDDEN))
    metadata = QWEN3MOE.metadata | {"expert_count": 512, "expert_feed_forward_length": 32}
    trace = driver(Model("qwen3moe", [layer] * layers, metadata), pes=2).trace
    heads = [event for event in trace.events("linear", pe=1) if event["args"]["layer"] == "output.weight"]
    start, end = (event["ts"] + event["dur"] for event in heads[-2:])
    return sum(start < event["ts"] <= end for event in trace.events(name, pe=1))


def test_a_token_takes_one_order_and_its_inputs(driver):
    """Each split of the graph would be another order."""
    assert events_in_last_token(driver, 3, "broadcast") == 2


def test_a_layer_takes_six_exchanges(driver):
    assert events_in_last_token(driver, 3, "wait") - events_in_last_token(driver, 2, "wait") == 6


def test_each_pe_holds_its_share_of_the_cache_and_only_what_is_filled(driver):
    heads, size, layers, pes = 16, 256, 2, 4
    wide = dict.fromkeys(["attn_q", "attn_k", "attn_v"], (heads * size, HIDDEN))
    layer = LLAMA.layers[0] | norms("attn") | ATTENTION | matrices(**wide, attn_output=(HIDDEN, heads * size))
    shape = {"attention.head_count": heads, "attention.head_count_kv": heads}
    shape |= {"attention.key_length": size, "attention.value_length": size}
    model = replace(LLAMA, layers=[layer] * layers, metadata=LLAMA.metadata | shape, types={})

    def memory(prompt):
        tokens = (7,) * (prompt + SINGLES)
        process = driver.start_paused(model, "--ubatch", 8, tokens=tokens, pes=pes)
        sizes = [memory_of(pid, "RssAnon") for pid in (process.pid, *workers_of(process, pes - 1))]
        assert start_up_lines(driver.finish(process, tokens).err)
        return np.array(sizes)

    even_share = (1008 - 8) * layers * 2 * heads * size * 2 / pes
    leader, *workers = (memory(1008) - memory(8)) / even_share
    assert all(0.7 < share < 1.7 for share in workers), workers  # A huge page is a quarter of a share.
    assert leader < 2.5  # It also has the masks and the logits.
