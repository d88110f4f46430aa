"""Which weights run on symfuse, and the line at start-up that says so."""

import pytest

from .driver import PASSES, start_up_lines
from .model_files import size_of
from .models import EXPERT_STEMS, LARGE, QWEN3MOE
from .tolerance import assert_same_bits, assert_within_rounding

DENSE_STEMS = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate_inp", "output")


def mebibytes(model, *stems):
    return size_of(model, model.named(*stems)) / 2**20


def as_printed(size):
    return pytest.approx(size, abs=0.051)


def test_one_line_says_how_many_bytes_run_where(driver):
    run = driver(LARGE)
    (line,) = start_up_lines(run.err)
    assert run.err.count("symfuse:") == 1
    assert line.taken == as_printed(mebibytes(LARGE, *DENSE_STEMS, *EXPERT_STEMS))
    assert line.taken + line.left == pytest.approx(size_of(LARGE, LARGE.shapes()) / 2**20, abs=0.11)
    assert "embeddings" in line.reasons


@pytest.mark.parametrize("pes", [2, 3])
def test_each_pe_holds_its_share(driver, pes):
    (line,) = start_up_lines(driver(LARGE, pes=pes).err)
    # Slices begin at multiples of 64 rows, so one of three PEs has half of a matrix of 256.
    assert line.held == pytest.approx([line.taken / pes] * pes, rel={2: 0.15, 3: 0.35}[pes])


@pytest.mark.parametrize("stem", ["attn_output", "ffn_gate_exps", "ffn_down_exps"])
@pytest.mark.parametrize("pes", [1, 2])
def test_one_matrix_of_a_layer_may_stay_with_ggml(driver, stock, stem, pes):
    model = QWEN3MOE
    run = driver(model, pes=pes, env={"SYMFUSE_LLAMA_SKIP": stem})
    assert_within_rounding(run.logits, stock, model)
    (line,) = start_up_lines(run.err)
    assert f"{mebibytes(model, stem):.1f} MiB are in SYMFUSE_LLAMA_SKIP" in line.reasons
    assert line.taken == as_printed(mebibytes(model, *{*DENSE_STEMS, *EXPERT_STEMS} - {stem}))
    assert not (run.trace.calls("linear") + run.trace.calls("moe")).keys() & set(model.named(stem))
    assert run.trace.calls("linear")["output.weight"] == PASSES


@pytest.mark.parametrize(
    ("pes", "skipped", "warns"), [(2, EXPERT_STEMS, True), (1, EXPERT_STEMS, False), (2, (), False)]
)
def test_the_line_says_if_ggml_has_much_to_multiply_on_few_cores(driver, pes, skipped, warns):
    run = driver(QWEN3MOE, pes=pes, env={"SYMFUSE_LLAMA_SKIP": ",".join(skipped)})
    assert ("one PE on this host may be faster" in run.err) == warns


def test_skipped_tensors_stay_with_ggml(driver, stock):
    run = driver(QWEN3MOE, env={"SYMFUSE_LLAMA_SKIP": "output, ffn_up_exps,attn"})
    assert_within_rounding(run.logits, stock, QWEN3MOE)
    (line,) = start_up_lines(run.err)
    assert f"{mebibytes(QWEN3MOE, 'output', 'ffn_up_exps'):.1f} MiB are in SYMFUSE_LLAMA_SKIP" in line.reasons
    assert not run.trace.calls("moe")
    assert "output.weight" not in run.trace.calls("linear")
    assert run.trace.calls("linear")["blk.0.attn_output.weight"] == PASSES  # Only whole names count.


def test_a_model_of_which_symfuse_takes_nothing_has_the_stock_bits(driver, stock):
    run = driver(QWEN3MOE, "--no-devices", pes=2, env={"SYMFUSE_LLAMA_SKIP": ",".join(DENSE_STEMS + EXPERT_STEMS)})
    assert_same_bits(run.logits, stock.logits(QWEN3MOE))
    assert [line.taken for line in start_up_lines(run.err)] == [0]
