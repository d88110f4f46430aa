"""The ways in which programs load and use models."""

import os
import re
import select
import shutil
from pathlib import Path

import numpy as np
import pytest

from .driver import PASSES, memory_of, read_logits, start_up_lines, workers_of
from .model_files import size_of, write_hollow_model, write_model
from .models import DEEPSEEK2, EXPERT_STEMS, GPT_OSS, LARGE, LLAMA, QWEN3MOE, of_size
from .tolerance import MOST_TIMES_STOCK, assert_same_bits, assert_within_rounding, times_stock_error

on_one_pe_and_two = pytest.mark.parametrize("pes", [1, 2])


@pytest.mark.parametrize(
    ("model", "stems"),
    [
        (LLAMA, ("attn_q", "attn_output", "ffn_up", "ffn_down")),
        (QWEN3MOE, EXPERT_STEMS),
        (GPT_OSS, ("ffn_down_exps",)),
    ],
    ids=["dense", "experts", "biased experts"],
)
def test_an_adapter_is_applied(driver, stock, model, stems):
    flags = "--lora", stock.adapter(model, *stems)
    run = driver(model, *flags)
    assert_within_rounding(run.logits, stock, model, *flags)
    assert times_stock_error(stock.logits(model), stock, model, *flags) > MOST_TIMES_STOCK
    assert run.trace.calls("linear")["blk.0.attn_output.weight"] == PASSES
    assert len(start_up_lines(run.err)) == 1
    assert_same_bits(driver(model, *flags, pes=2).logits, run.logits)


def test_an_adapter_for_the_attention_leaves_the_experts_fused(driver, stock):
    flags = "--lora", stock.adapter(QWEN3MOE, "attn_q", "attn_v")
    run = driver(QWEN3MOE, *flags)
    assert_within_rounding(run.logits, stock, QWEN3MOE, *flags)
    assert run.trace.calls("moe") == dict.fromkeys(QWEN3MOE.named("ffn_down_exps"), PASSES)


@on_one_pe_and_two
def test_a_model_may_be_split_over_files(driver, tmp_path, pes):
    write_model(GPT_OSS, tmp_path / "split.gguf", split_max_tensors=5)
    first, *others = sorted(tmp_path.glob("split-*.gguf"))
    assert len(others) > 2
    assert_same_bits(driver(first, pes=pes).logits, driver(GPT_OSS).logits)


@on_one_pe_and_two
@pytest.mark.parametrize("model", [LLAMA, LARGE], ids=["tied", "large"])
def test_a_model_loads_without_mmap(driver, model, pes):
    assert_same_bits(driver(model, "--no-mmap", pes=pes).logits, driver(model).logits)


@on_one_pe_and_two
def test_one_model_follows_another_and_gets_its_memory(driver, stock, pes):
    models = [LARGE, GPT_OSS, LLAMA, GPT_OSS]
    alone = {model: driver(model, pes=pes) for model in set(models)}
    run = driver(models[-1], *map(stock.path, models[:-1]), pes=pes)
    for index, model in enumerate(models):
        assert_same_bits(read_logits(driver.folder, model=index), alone[model].logits)
    assert start_up_lines(run.err) == [start_up_lines(alone[model].err)[0] for model in models]


@on_one_pe_and_two
@pytest.mark.parametrize("flags", [[], ["--every-node"]], ids=["fused", "one node at a time"])
def test_contexts_work_at_once(driver, pes, flags):
    alone = driver(DEEPSEEK2, *flags)
    run = driver(DEEPSEEK2, "--contexts", 3, *flags, pes=pes)
    for context in range(3):
        assert_same_bits(read_logits(driver.folder, context=context), alone.logits)
    assert run.trace.calls("linear")["output.weight"] == 3 * PASSES
    assert len(start_up_lines(run.err)) == 1


def memory_for_large_model(driver, field, pes):
    """What each PE has beyond what it has for a small model, as a fraction of the additional weights."""

    def measure(model):
        process = driver.start_paused(model, pes=pes)
        pids = [process.pid, *workers_of(process, pes - 1)]
        sizes = [memory_of(pid, field) for pid in pids]
        driver.finish(process)
        return np.array(sizes)

    weights = size_of(LARGE, LARGE.shapes()) - size_of(QWEN3MOE, QWEN3MOE.shapes())
    return (measure(LARGE) - measure(QWEN3MOE)) / weights


def test_the_pages_of_the_file_are_given_up_once_they_are_packed(driver):
    assert 0.8 < memory_for_large_model(driver, "VmRSS", pes=1)[0] < 1.6


@on_one_pe_and_two
def test_the_progress_is_that_of_reading_and_packing(driver, tmp_path, pes):
    model = of_size(layers=4, width=1024, count=64)
    write_hollow_model(model, path := tmp_path / "hollow.gguf")

    def measure(loaded):
        process = driver.start_paused(path, loaded=loaded, pes=pes)
        pids = [process.pid, *workers_of(process, pes - 1)]
        sizes = [sum(memory_of(pid, field) for pid in pids) for field in ("RssAnon", "RssFile")]
        driver.finish(process)
        return np.array(sizes) / size_of(model, model.shapes())

    start, middle, end = map(measure, [0, 0.5, 1])
    assert middle[0] - start[0] == pytest.approx(0.55, abs=0.15)
    assert end[0] - start[0] == pytest.approx(1.1, abs=0.15)
    assert start[1] < end[1] + 0.1  # Nothing has been read ahead of the display.


@pytest.mark.parametrize(("flags", "has_copy"), [([], False), (["--no-mmap"], True)], ids=["mapped", "read"])
def test_a_worker_on_the_same_host_takes_its_rows_from_the_file(driver, tmp_path, flags, has_copy):
    """A copy of its half of a tensor would take 68 MiB, beside the packed ones."""
    write_hollow_model(of_size(layers=1, width=8192, count=64), path := tmp_path / "hollow.gguf")
    process = driver.start_paused(path, *flags, "--pause", loaded=0, pes=2)
    (worker,) = workers_of(process, 1)
    print(file=process.stdin, flush=True)
    sizes = []
    while not select.select([process.stdout], [], [], 0.001)[0]:
        sizes.append(memory_of(worker, "RssAnon"))
    assert (max(sizes) - memory_of(worker, "RssAnon") > 20 << 20) == has_copy
    driver.finish(process)


@pytest.mark.parametrize("is_replaced", [False, True], ids=["removed", "replaced"])
def test_a_file_may_lose_its_name_while_it_loads(driver, stock, tmp_path, is_replaced):
    path = Path(shutil.copy(stock.path(LARGE), tmp_path / "a model.gguf"))
    process = driver.start_paused(path, loaded=0.3, pes=2)
    path.unlink()
    if is_replaced:
        write_hollow_model(LARGE, path)
    assert_same_bits(driver.finish(process).logits, driver(LARGE).logits)


def test_neither_of_two_pes_holds_the_whole_model(driver):
    assert memory_for_large_model(driver, "RssAnon", pes=2) == pytest.approx([0.6, 0.6], abs=0.25)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root may lock that much under the usual limit")
@pytest.mark.parametrize("flags", [[], ["--mlock"]], ids=["default", "mlock"])
def test_mlock_locks_the_weights_on_every_pe(driver, flags):
    process = driver.start_paused(LARGE, *flags, pes=2)
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in (process.pid, *workers_of(process, 1))]
    locked = [1024 * int(re.search(r"Locked:\s+(\d+)", text)[1]) for text in rollups]
    logits = driver.finish(process).logits
    assert [size > 0.45 * size_of(LARGE, LARGE.named(*EXPERT_STEMS)) for size in locked] == [bool(flags)] * 2
    assert_same_bits(logits, driver(LARGE).logits)


@on_one_pe_and_two
def test_too_little_memory_is_an_error_that_gives_the_size(driver, tmp_path, pes):
    """The experts take 6 TiB."""
    model = of_size(layers=30, width=2**20, count=256)
    write_hollow_model(model, path := tmp_path / "hollow.gguf")
    process = driver.start(path, pes=pes)
    _, err = process.communicate(timeout=60)
    path.unlink()
    assert process.returncode == 1, err
    (needed,) = re.findall(r"out of memory: the weights need (\d+) MiB on this host, and \d+ MiB is available", err)
    assert int(needed) == pytest.approx(size_of(model, model.named(*EXPERT_STEMS)) / 2**20, rel=0.001)
    assert err.endswith("cannot load the model\n")
