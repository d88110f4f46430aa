"""symfuse beside a GPU: where each weight lies, and which side multiplies it."""

import re
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest

from .driver import DRIVER, LONG, PASSES, SINGLES, TOKENS, each_of, memory_of, start_up_lines, workers_of
from .gpus import PacedGpus, rpc_server
from .model_files import size_of, write_hollow_model
from .models import ARCHITECTURES, DEEPSEEK2, EXPERT_STEMS, FLOATS, GPT_OSS, LARGE, LLAMA, QWEN3MOE, of_size
from .server import PINNED_BUILD
from .tolerance import MOST_TIMES_STOCK, assert_same_bits, assert_within_rounding, errors_by_token

PROMPT = len(TOKENS) - SINGLES
ALL_EXPERT_STEMS = (*EXPERT_STEMS, "ffn_gate_up_exps")
MOE_ARCHITECTURES = {name: model for name, model in ARCHITECTURES.items() if model.named("ffn_down_exps")}
# llama.cpp's flags, the same for the driver, and the matrices that they leave on the CPU.
PLACEMENTS = {
    "--cpu-moe": (["--cpu-moe"], r"_exps"),
    "-ncmoe": (["--on-cpu", r"blk\.[01]\.ffn_\w+_exps"], r"blk\.[01]\.ffn_\w+_exps"),
    "-ot": (["--on-cpu", r"_exps|_shexp|attn_output"], r"_exps|_shexp|attn_output"),
    "-ngl": (["--layers", 2], r"blk\.[01]\."),
}


@pytest.fixture
def gpus(tmp_path):
    return PacedGpus(tmp_path)


@pytest.fixture
def servers():
    with ExitStack() as stack:
        yield lambda count: [word for _ in range(count) for word in ("--rpc", stack.enter_context(rpc_server()))]


def slots_of(model, tokens=PROMPT):
    return tokens * model.metadata["expert_used_count"]


def assert_shared(run, gpus, model, names, share):
    """The GPU has the least number of experts that reach the share, and an expert has at most a row for each token."""
    for name in names:
        assert share * slots_of(model) <= gpus.rows()[name] < share * slots_of(model) + (PROMPT if 0 < share < 1 else 1)
        if "down" in name:
            assert run.trace.calls("moe")[name] == SINGLES + (gpus.rows()[name] < slots_of(model))


@pytest.mark.parametrize(("share", "pes"), [(0, 3), (0.3, 1), (0.3, 3), (1, 3)])
@each_of(MOE_ARCHITECTURES)
def test_an_architecture_gives_the_stock_logits_with_its_experts_shared(driver, stock, gpus, model, share, pes):
    run = driver(model, "--cpu-moe", pes=pes, env=gpus.env(share))
    assert_within_rounding(run.logits, stock, model)
    experts = model.named(*ALL_EXPERT_STEMS)
    assert set(model.named("attn_output", "ffn_gate_inp")) <= gpus.holders().keys()
    assert not gpus.holders().keys() & set(experts)
    assert not run.trace.calls("linear")
    if model.architecture != "llama4":  # Its experts take a row for each slot, which the GPU does not share.
        assert_shared(run, gpus, model, experts, share)


@pytest.mark.parametrize(("pes", "count"), [(1, 1), (3, 2)])
@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize(("flags", "on_cpu"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_symfuse_gets_what_the_flags_leave_on_the_cpu(driver, stock, gpus, flags, on_cpu, share, pes, count):
    model = DEEPSEEK2
    run = driver(model, *flags, pes=pes, env=gpus.env(share, count=count))
    assert_within_rounding(run.logits, stock, model)
    matrices = model.named(*EXPERT_STEMS, "attn_q_a", "attn_output", "ffn_down", "ffn_down_shexp", "output")
    ours = [name for name in matrices if re.search(on_cpu, name)]
    assert set(matrices) - gpus.holders().keys() == set(ours)
    assert len(set(gpus.holders().values())) == count
    assert_shared(run, gpus, model, [name for name in ours if "_exps" in name], share)
    dense = run.trace.calls("linear", pe=pes - 1)
    for name in model.named("attn_output", "ffn_down", "ffn_down_shexp", "output"):
        assert (dense[name], gpus.rows()[name]) == ((PASSES, 0) if name in ours else (0, len(TOKENS))), name


@pytest.mark.parametrize(("share", "pes", "count"), [("auto", 1, 1), (0.3, 3, 2), (1, 1, 2), (1, 3, 1)])
@each_of({"gpt-oss": GPT_OSS, "deepseek2": DEEPSEEK2})
def test_an_rpc_server_gets_the_layers_and_a_share_only_if_that_is_set(
    driver, stock, servers, model, share, pes, count
):
    run = driver(model, *servers(count), "--cpu-moe", pes=pes, env={"SYMFUSE_GPU_SHARE": str(share)})
    assert_within_rounding(run.logits, stock, model)
    (line,) = start_up_lines(run.err)
    assert line.taken == pytest.approx(size_of(model, model.named(*EXPERT_STEMS)) / 2**20, abs=0.051)
    assert run.trace.calls("moe") == dict.fromkeys(model.named("ffn_down_exps"), SINGLES + (share != 1))
    assert ("RPC0 gets no share of long batches" in run.err) == (share == "auto")


@pytest.mark.parametrize("share", [0.8, 0.9])
def test_a_share_that_takes_several_loads_and_rounds_has_the_same_bits_on_any_pes(driver, stock, gpus, tmp_path, share):
    """In floats, where a row that is lost or added twice stands out."""
    model = of_size(layers=1, width=4096, count=24)
    model.types[""] = "F16"
    run = driver(model, "--cpu-moe", "--threads", 2, env=gpus.env(share))
    assert len(gpus.lines("product")) > 3 * 3
    assert run.trace.calls("moe")["blk.0.ffn_down_exps.weight"] > PASSES
    assert_within_rounding(run.logits, stock, model)
    for env in ({}, {"SYMFUSE_TRANSPORT": "tls"}):
        assert_same_bits(driver(model, "--cpu-moe", pes=3, env=gpus.env(share) | env).logits, run.logits)


def test_by_default_the_gpu_is_measured_on_a_share(driver, stock, gpus):
    run = driver(FLOATS, "--cpu-moe", "--ubatch", 64, tokens=LONG, env=gpus.env())
    assert "PACED0 shares long batches with the PEs" in run.err
    assert gpus.rows()["blk.0.ffn_down_exps.weight"] > 0
    assert_near_stock(run.logits, stock, FLOATS)


def assert_near_stock(logits, stock, model):
    """Among so many tokens, rounding changes the experts of a few."""
    exact = stock.exact(model, tokens=LONG)
    ours, theirs = (
        np.quantile(errors_by_token(each, exact), 0.9) for each in (logits, stock.logits(model, tokens=LONG))
    )
    assert ours <= MOST_TIMES_STOCK * theirs


@pytest.mark.parametrize(("link", "pays"), [(1e7, False), (1e13, True)])
def test_the_share_follows_the_link(driver, gpus, link, pays):
    """The portable kernels are so slow that no machine's noise can turn this round."""
    env = gpus.env(link=link) | {"SYMFUSE_ISA": "portable"}
    process = driver.start(LARGE, "--cpu-moe", "--ubatch", 64, tokens=LONG, env=env)
    _, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    rows = [line["rows"] for line in gpus.lines("product") if line["product"] == "blk.0.ffn_down_exps.weight"]
    on_gpu = sum(rows) / slots_of(LARGE, 640)
    assert on_gpu > 0.5 if pays else on_gpu < 0.05


@pytest.mark.parametrize(
    ("flags", "share", "reason"),
    [(["--no-op-offload"], 1, "offloading of operations is off"), ([], 0, "SYMFUSE_GPU_SHARE is 0")],
)
def test_without_a_share_the_pes_multiply_all_and_a_line_says_why(driver, gpus, flags, share, reason):
    run = driver(DEEPSEEK2, *PLACEMENTS["-ot"][0], *flags, tokens=LONG, env=gpus.env(share))
    assert re.search(f"symfuse: PACED0 gets no share of long batches, since .*{reason}", run.err)
    assert "No layer is offloaded" not in run.err
    assert not [name for name in gpus.rows() if re.search(PLACEMENTS["-ot"][1], name)]


@pytest.mark.parametrize("pes", [1, 3])
def test_a_long_batch_takes_dense_matrices_to_the_gpu(driver, stock, gpus, pes):
    run = driver(LLAMA, "--layers", 1, tokens=LONG, pes=pes, env=gpus.env(1))
    assert_near_stock(run.logits, stock, LLAMA)
    for name in LLAMA.named("attn_q", "attn_k", "attn_output", "ffn_up", "ffn_down"):
        assert gpus.rows()[name] == len(LONG) - SINGLES, name
    assert run.trace.calls("linear")["blk.0.ffn_down.weight"] == SINGLES


def stock_beside(driver, stock, model, *flags, env):
    words = [DRIVER, "--prompt", PROMPT, "--verbose", *flags, stock.path(model)]
    log = subprocess.run(list(map(str, words)), cwd=driver.folder, env=env, check=True, text=True, capture_output=True)
    return np.fromfile(driver.folder / "logits.0.0.bin", np.float32).reshape(len(TOKENS), -1), log.stderr


def test_holding_no_weights_symfuse_changes_nothing(driver, stock, gpus):
    run = driver(QWEN3MOE, "--verbose", pes=2, env=gpus.env(count=2))
    logits, log = stock_beside(driver, stock, QWEN3MOE, env=gpus.env(count=2))
    assert_same_bits(run.logits, logits)
    assert [line.taken for line in start_up_lines(run.err)] == [0]
    for pattern in ("pipeline parallelism enabled", r"nodes = .*, splits = .*", r"PACED\w+ +compute buffer size = .*"):
        assert re.findall(pattern, run.err) == re.findall(pattern, log) != []


def test_results_go_to_pinned_memory(driver, gpus):
    run = driver(QWEN3MOE, "--cpu-moe", "--verbose", env=gpus.env())
    assert set(re.findall(r"(\w+) +compute buffer size =", run.err)) == {"PACED0", "PACED_Host"}


def test_the_cache_of_experts_gets_its_experts(driver, stock, gpus):
    flags = "--cpu-moe", "--moe-cache-mib", 1
    run = driver(QWEN3MOE, *flags, "--verbose", env=gpus.env())
    assert "MoE cache size" in run.err
    assert "are for the cache of experts" in start_up_lines(run.err)[0].reasons
    assert_same_bits(run.logits, stock_beside(driver, stock, QWEN3MOE, *flags, env=gpus.env())[0])


@pytest.mark.parametrize(
    ("pes", "shortage"), [(1, {"fault": "memory"}), (2, {"fault": "memory"}), (1, {"memory": 2**28})]
)
def test_if_the_gpu_has_no_room_the_pes_do_all(driver, gpus, pes, shortage):
    run = driver(QWEN3MOE, "--cpu-moe", pes=pes, env=gpus.env(0.3, **shortage))
    assert len(re.findall("PACED0 has (?:no room for|only) .*, so the PEs multiply all experts", run.err)) == 1
    assert_same_bits(run.logits, driver(QWEN3MOE, "--cpu-moe", env=gpus.env(0)).logits)


@pytest.mark.parametrize("pes", [1, 2])
def test_a_gpu_that_fails_is_named(driver, gpus, pes):
    process = driver.start(LARGE, "--cpu-moe", pes=pes, env=gpus.env(0.5, fault="compute"))
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1
    assert "symfuse: PACED0 failed to multiply blk.0." in err


@pytest.mark.parametrize("share", ["1.5", "-0.1", "0,3", "30%", "nan", "half"])
def test_a_bad_share_is_refused(symfuse, share):
    symfuse.refuses("llama", DRIVER, env={"SYMFUSE_GPU_SHARE": share}, saying=f"GPU_SHARE is '{share}'", status=1)


@pytest.mark.parametrize("pes", [1, 2])
def test_memory_holds_the_experts_once_and_the_gpu_holds_little(driver, gpus, tmp_path, pes):
    def peaks(model, share):
        write_hollow_model(model, path := tmp_path / "hollow.gguf")
        process = driver.start_paused(path, "--cpu-moe", pes=pes, env=gpus.env(share, link=1e12))
        peak = sum(memory_of(pid, "VmHWM") for pid in (process.pid, *workers_of(process, pes - 1)))
        driver.symfuse.started.pop().communicate(timeout=60)
        return peak, gpus.most_bytes(), size_of(model, model.named(*EXPERT_STEMS))

    # The difference between two models leaves the buffers out.
    small, large = (np.array(peaks(of_size(layers, width=4096, count=64), 1)) for layers in (1, 4))
    in_memory, on_gpu, experts = large - small
    assert in_memory < 1.05 * experts
    assert on_gpu < 0.02 * experts
    assert small[1] < 200 * 2**20 < small[2]


@pytest.mark.full
def test_fit_leaves_experts_to_symfuse(start_server, build, stock, gpus):
    if build is not PINNED_BUILD:
        pytest.skip("the stand-in is built for the pinned llama.cpp")
    model = of_size(layers=4, width=4096, count=8)
    flags = "--model", stock.path(model), "--ctx-size", 512, "--fit-target", 1
    server = start_server(*flags, pes=2, env=gpus.env(0.5, memory=2**27)).wait_until_ready()
    assert server.chat("Enough words for a long batch. " * 4, 4)["usage"]["completion_tokens"] == 4
    (line,) = server.stop()
    ours = set(model.named(*EXPERT_STEMS)) - gpus.holders().keys()
    assert set(model.named("attn_output")) <= gpus.holders().keys()
    assert 0 < len(ours) < len(model.named(*EXPERT_STEMS))
    assert line.taken == pytest.approx(size_of(model, ours) / 2**20, abs=0.051)
