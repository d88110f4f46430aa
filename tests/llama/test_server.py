"""llama-server's answers."""

import string
from collections import Counter

import pytest

from .model_files import tokenize
from .models import QWEN3MOE
from .server import chat_request, text_of

MODEL = QWEN3MOE
LETTERS = tokenize(string.ascii_lowercase)[1:]


@pytest.fixture(params=[1, 2], ids=["1 PE", "2 PEs"])
def pes(request):
    return request.param


@pytest.fixture
def serve(start_server, stock):
    def serve(*flags, pes):
        flags = "--model", stock.path(MODEL), "--ctx-size", 32768, *flags
        server = start_server(*flags, pes=pes, env={"SYMFUSE_TRACE": "trace.json"}).wait_until_ready()
        return server.find_workers() if pes > 1 else server

    return serve


def assert_is_the_greedy_answer(stock, prompt, tokens, answer):
    """Rounding may decide between two letters that are nearly as likely, so no other run need give the same text."""
    text = text_of(answer)
    assert len(text) == tokens
    sequence = tuple(tokenize(prompt + text))
    logits = stock.exact(MODEL, tokens=sequence)[len(prompt) : -1]
    chosen = logits[range(tokens), sequence[-tokens:]]
    assert (logits[:, LETTERS].max(axis=1) - chosen).max() < 0.2 * logits.std()


def batch_sizes(trace):
    calls = [event["args"] for event in trace.events("moe")]
    return Counter(call["tokens"] for call in calls if call["layer"] == "blk.0.ffn_down_exps.weight")


def test_the_server_answers_concurrent_requests_through_the_back_end(serve, stock, pes):
    server = serve("--parallel", 4, pes=pes)
    prompts = [f"{word}-is-the-start-of-request-{index}" for index, word in enumerate(["a", "bb", "ccc", "d", "ee"])]
    answers = server.chat_at_once(prompts, 200)
    (line,) = server.stop()
    assert line.taken > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_is_the_greedy_answer(stock, prompt, 200, answer)
    steps = batch_sizes(server.trace)
    assert steps[2] + steps[3] + steps[4] > 50, steps  # The slots' tokens share a call.
    assert server.trace.calls("linear")["output.weight"] >= 2 * 200


def test_the_server_goes_on_after_a_cancelled_request(serve, stock, pes):
    server = serve("--parallel", 1, pes=pes)
    request = chat_request("endless", 30000) | {"stream": True}
    with server.send(request) as connection, connection.getresponse() as response:
        assert response.readline().startswith(b"data: ")
    assert_is_the_greedy_answer(stock, "the-next-one", 20, server.chat("the-next-one", 20))
    server.stop()
    assert 20 <= batch_sizes(server.trace).total() < 15000


def test_a_draft_model_runs_beside_the_model(serve, stock, pes):
    draft = stock.path(MODEL.amplified({"ffn_down_exps.weight": 1.2}))
    flags = ["--spec-type", "draft-simple", "--spec-draft-n-max", 5, "--spec-draft-p-min", 0]
    server = serve("--model-draft", draft, *flags, "--parallel", 1, pes=pes)
    answer = server.chat("a-prompt-for-two-models", 100)
    assert [line.taken > 0 for line in server.stop()] == [True, True]
    assert_is_the_greedy_answer(stock, "a-prompt-for-two-models", 100, answer)
    assert 0 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"]
    steps = batch_sizes(server.trace)
    assert steps[1] > steps[6] > 0, steps  # The draft's tokens come one by one, and the model checks five at once.
