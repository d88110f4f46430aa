"""One request gets one answer from llama-server, whatever else the server does."""

import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from conftest import eventually

from .driver import LONG
from .models import ARCHITECTURES, QWEN3MOE, WITH_MTP
from .server import CONDA_BUILD
from .test_weights import with_free_memory

PROMPT = [int(token) % 256 + 3 for token in LONG]
IN_CI = ("qwen3moe", "gpt-oss", "deepseek2", "gated delta", "nemotron_h_moe")
MODELS = [
    pytest.param(model, id=name, marks=() if name in IN_CI else pytest.mark.full)
    for name, model in ARCHITECTURES.items()
    if name != "grok"  # llama.cpp turns flash attention off for it.
]


@pytest.fixture
def serve(start_server, stock):
    def serve(*flags, model=QWEN3MOE, pes=2, context=4096):
        flags = "--model", stock.path(model), "--ctx-size", context, "--slot-save-path", ".", *flags
        return start_server(*flags, pes=pes).wait_until_ready()

    return serve


def complete(server, prompt=PROMPT, tokens=12, **settings):
    request = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "n_probs": 4, "return_tokens": True}
    return server.post("/completion", request | {"grammar": "root ::= [a-z] root"} | settings)


def log_probabilities(answer):
    return [
        [(top["id"], top["logprob"]) for top in step["top_logprobs"]] for step in answer["completion_probabilities"]
    ]


def other_prompt(seed):
    random = np.random.default_rng(seed)
    return random.integers(3, 259, random.integers(20, 300)).tolist()


def complete_under_load(server, **settings):
    """Others come and go meanwhile, so that the request's cells lie scattered and out of order."""
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(complete, server, other_prompt(seed), 10 + 15 * seed) for seed in range(4)]
        ours = pool.submit(complete, server, **settings)
        others += [pool.submit(complete, server, other_prompt(seed), 30) for seed in range(4, 9)]
        assert all(other.result()["tokens"] for other in others)
        return ours.result()


@pytest.mark.parametrize("model", MODELS)
def test_a_request_gets_the_same_log_probabilities_under_any_load(serve, build, model):
    if build is CONDA_BUILD and model.architecture not in ("qwen3moe", "gpt-oss", "qwen35moe", "deepseek2"):
        pytest.skip("conda-forge's llama.cpp is older than this architecture, or builds another graph for it")
    expected = log_probabilities(complete(serve("--parallel", 1, model=model, pes=1)))
    assert len(expected) == 12

    # conda-forge's server aborts when the other slots leave no cells to restore a sliding window's checkpoint into.
    checkpoints = ["--ctx-checkpoints", 0] if build is CONDA_BUILD and model.architecture == "gpt-oss" else []
    for cache in ("--kv-unified", "--no-kv-unified"):
        server = serve("--parallel", 4, cache, "-b", 150, "-ub", 70, *checkpoints, model=model)
        assert log_probabilities(complete_under_load(server)) == expected
        assert log_probabilities(complete(server)) == expected  # From its slot, or the prompt cache.
        for seed in range(10, 14):
            complete(server, other_prompt(seed), id_slot=seed % 4)
        assert log_probabilities(complete_under_load(server)) == expected  # From the prompt cache.
        server.stop()


def test_the_prompt_cache_brings_back_a_context_that_lay_out_of_order(serve):
    longer = PROMPT + other_prompt(0)
    expected = log_probabilities(complete(serve("--parallel", 1, pes=1), longer))
    server = serve("--parallel", 2, "--kv-unified", "--no-cache-idle-slots")
    complete(server, other_prompt(1) * 2, id_slot=0)
    complete(server, PROMPT[:300], 1, id_slot=1)
    server.post("/slots/0?action=erase", {})
    complete(server, PROMPT, 1, id_slot=1)  # The rest takes the cells before its start.
    server.post("/slots/1?action=save", {"filename": "slot.bin"})
    server.post("/slots/1?action=erase", {})
    server.post("/slots/0?action=restore", {"filename": "slot.bin"})
    answer = complete(server, longer, id_slot=0)
    assert answer["timings"]["cache_n"] == len(PROMPT)
    assert log_probabilities(answer) == expected


def test_speculation_changes_no_later_log_probability(serve, stock):
    """llama.cpp reports none for drafted tokens. The next request continues from their rows in the cache."""
    draft = stock.path(QWEN3MOE.amplified({"ffn_down_exps.weight": 1.2}))
    flags = ["--model-draft", draft, "--spec-type", "draft-simple", "--spec-draft-n-max", 5, "--spec-draft-p-min", 0]
    answers = []
    for server in (serve("--parallel", 1, pes=1), serve("--parallel", 1, *flags)):
        first = complete(server, tokens=60)
        answers.append((first["tokens"], log_probabilities(second := complete(server, PROMPT + first["tokens"], 1))))
        assert second["timings"]["cache_n"] > len(PROMPT) + 50
    assert first["timings"]["draft_n_accepted"] > 0
    assert answers[0] == answers[1]


def test_multi_token_prediction_changes_no_token(serve, build):
    if build is CONDA_BUILD:
        pytest.skip("conda-forge's llama.cpp is older than this")
    expected = complete(serve("--parallel", 1, model=WITH_MTP, pes=1), tokens=60)
    flags = "--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0
    answers = [complete(serve("--parallel", 1, *flags, model=WITH_MTP, pes=pes), tokens=60) for pes in (1, 3)]
    assert [answer["tokens"] for answer in answers] == [expected["tokens"]] * 2
    drafted = [(answer["timings"]["draft_n"], answer["timings"]["draft_n_accepted"]) for answer in answers]
    assert drafted[0] == drafted[1]
    assert drafted[0][0] > 60


def first_step(answer):
    return dict(log_probabilities(answer)[0])


def assert_close(answer, expected):
    ours, theirs = first_step(answer), first_step(expected)
    common = ours.keys() & theirs.keys()
    assert len(common) >= 3
    assert [ours[token] for token in common] == pytest.approx([theirs[token] for token in common], abs=0.06)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize(("saving", "restoring"), [(0, 2), (2, 0), (1, 2)], ids=["to ours", "to stock", "ours"])
def test_a_slot_file_opens_with_and_without_symfuse(serve, saving, restoring, cache):
    flags = "--parallel", 1, "-ctk", cache, "-ctv", cache
    first = serve(*flags, pes=saving)
    complete(first, PROMPT[:-5], 1)
    first.post("/slots/0?action=save", {"filename": "slot.bin"})
    expected = complete(first)

    second = serve(*flags, pes=restoring)
    second.post("/slots/0?action=restore", {"filename": "slot.bin"})
    answer = complete(second)
    assert answer["timings"]["cache_n"] == len(PROMPT) - 5
    assert_close(answer, expected)
    if saving and restoring:
        assert log_probabilities(answer) == log_probabilities(expected)


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_cache_reuse_shifts_the_keys_as_llama_cpp_does(serve, cache):
    def continue_after_a_cut(pes):
        server = serve("--parallel", 1, "--cache-reuse", 16, "-ctk", cache, "-ctv", cache, pes=pes)
        complete(server, PROMPT, 1)
        answer = complete(server, PROMPT[:20] + PROMPT[600:] + [50, 60])
        assert answer["timings"]["prompt_n"] < 10
        return answer

    assert_close(continue_after_a_cut(2), continue_after_a_cut(0))


def test_a_context_shift_gives_the_same_bits_on_any_number_of_pes(serve):
    answers = [
        complete(serve("--parallel", 1, "--context-shift", context=256, pes=pes), PROMPT[:200], 400) for pes in (1, 3)
    ]
    assert len(answers[0]["tokens"]) == 400
    assert log_probabilities(answers[0]) == log_probabilities(answers[1])


@pytest.mark.parametrize("cache", ["--kv-unified", "--no-kv-unified"])
@pytest.mark.parametrize("model", [QWEN3MOE, ARCHITECTURES["gated delta"]], ids=["attention", "gated delta"])
def test_completions_that_share_a_prompt_each_get_its_answer(serve, model, cache):
    server = serve("--parallel", 2, cache, model=model)
    expected = log_probabilities(complete(server))
    assert [log_probabilities(answer) for answer in complete(server, n_cmpl=2, cache_prompt=False)] == [expected] * 2


def test_a_server_wakes_from_its_sleep_with_the_same_answers(serve):
    server = serve("--parallel", 1, "--sleep-idle-seconds", 1)
    expected = log_probabilities(complete(server))
    eventually(lambda: "sleeping" in server.output())
    assert log_probabilities(complete(server)) == expected
    assert len(server.stop()) == 2


def test_fit_chooses_a_context_for_which_there_is_room(start_server, stock, tmp_path):
    """The model was trained on 4 GiB of cache, and llama.cpp leaves a margin of 1 GiB."""
    model = replace(QWEN3MOE, metadata=QWEN3MOE.metadata | {"context_length": 2**22})
    flags = "--model", stock.path(model), "--parallel", 1, "-ub", 8
    server = start_server(*flags, pes=2, under=with_free_memory(tmp_path, 2 << 30)).wait_until_ready()
    assert 2**19 < int(re.search(r"n_ctx\w* = (\d+)", server.output())[1]) <= 2**20
    assert complete(server)["tokens"]


def test_embeddings_are_those_of_llama_cpp(serve):
    def embed(pes):
        answer = serve("--embeddings", "--pooling", "mean", pes=pes).post("/v1/embeddings", {"input": PROMPT[:300]})
        return np.array(answer["data"][0]["embedding"])

    assert embed(2) @ embed(0) > 0.999
