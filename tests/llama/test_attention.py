"""Attention and the rest of the graph at contexts past one batch, and the flags that take them from symfuse."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from .driver import LONG, PASSES, SINGLES, each_of, memory_of, start_up_lines, workers_of
from .model_files import write_hollow_model
from .models import (
    ARCHITECTURES,
    DELTA,
    GPT_OSS,
    HIDDEN,
    INDEXER,
    LLAMA,
    NEMOTRON,
    QWEN3MOE,
    Model,
    matrices,
    norms,
    routing,
)
from .tolerance import MOST_TIMES_STOCK, assert_same_bits, assert_within_rounding, errors_by_token

# llama.cpp turns flash attention off for Grok.
WITH_FLASH = {name: model for name, model in ARCHITECTURES.items() if name != "grok"}
KINDS = {name: WITH_FLASH[name] for name in ("qwen3moe", "gpt-oss", "deepseek2", "indexer", "gated delta")}
PR_SET_THP_DISABLE = 41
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


@each_of(KINDS | {"scan": NEMOTRON})
def test_drafts_that_are_taken_back_leave_no_trace(driver, model):
    expected = driver(model).logits
    run = driver(model, "--drafts", 3, pes=2)
    assert_same_bits(run.logits, expected)
    assert bool(run.trace.events("gated delta", pe=1)) == (model is DELTA)
    assert bool(run.trace.events("selective scan", pe=1)) == (model is NEMOTRON)


def test_the_pes_share_the_first_mambas_scan(driver):
    assert driver(ARCHITECTURES["mamba"], pes=2).trace.events("selective scan", pe=1)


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


def without_huge_pages():
    """One of them is as large as the shares below."""
    assert ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, 1, 0, 0, 0) == 0


def test_each_of_eight_pes_holds_its_share_of_the_weights_and_of_the_filled_cache(driver, tmp_path):
    """Two PEs share each KV head, and the experts' width does not divide among them."""
    hidden, width, heads, size, layers, pes = 512, 768, 4, 512, 6, 8
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v"], (heads * size, hidden))
    layer |= dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], (32, width, hidden)) | {
        "ffn_down_exps": (32, hidden, width)
    }
    layer = matrices(**layer, attn_output=(hidden, heads * size), ffn_gate_inp=(32, hidden))
    shape = {"attention.head_count_kv": heads, "attention.key_length": size, "attention.value_length": size}
    shape |= routing(width, used=2, count=32) | {"embedding_length": hidden, "feed_forward_length": width}
    ends = matrices(token_embd=(301, hidden), output=(301, hidden)) | norms("output", width=hidden)
    model = tmp_path / "hollow.gguf"
    write_hollow_model(Model("llama", [layer | norms("attn", "ffn", width=hidden)] * layers, shape, others=ends), model)

    def measure(prompt):
        tokens = (7,) * (prompt + SINGLES)
        process = driver.start_paused(model, "--ubatch", 24, tokens=tokens, pes=pes, preexec_fn=without_huge_pages)
        sizes = [memory_of(pid, "RssAnon") for pid in (process.pid, *workers_of(process, pes - 1))]
        (line,) = start_up_lines(driver.finish(process, tokens).err)
        return np.array(sizes), line

    (short, line), (long, _) = measure(500), measure(1012)
    leader, *workers = grown = (long - short) / 2**20
    cache = 512 * layers * 2 * heads * size * 2 / 2**20
    assert max(line.held) + max(workers) <= 1.15 * (line.taken + cache) / pes
    assert all(1 <= share / (cache / pes) < 1.3 for share in workers), grown  # Each has its tables and scratch too.
    assert leader < 2 * cache / pes  # And it has the masks and the logits.
