"""conda-forge's build of llama-server, unmodified, on loopback."""

import http.client
import json
import os
import re
import signal
import string
from collections import Counter
from contextlib import ExitStack, closing

import pytest
from conftest import eventually, is_running

from .driver import CONDA_BACKEND, Trace, start_up_lines, workers_of
from .model_files import tokenize
from .models import QWEN3MOE

MODEL = QWEN3MOE
LETTERS = tokenize(string.ascii_lowercase)[1:]


class Server:
    def __init__(self, symfuse, program, model, *flags, pes):
        self.log = symfuse.folder / "server.log"
        self.trace = Trace(symfuse.folder / "trace.json")
        words = ["llama", "--pes", pes, "--backend", CONDA_BACKEND, program, "--model", model, *flags]
        words += ["--host", "127.0.0.1", "--port", 0, "--offline", "--threads", 1, "--ctx-size", 32768]
        with self.log.open("w") as log:
            self.process = symfuse.start(*words, env={"SYMFUSE_TRACE": "trace.json"}, stdout=log, stderr=log)
        self.port = int(eventually(self.announced_port)[1])
        self.workers = workers_of(self.process, pes - 1)

    def announced_port(self):
        assert self.process.poll() is None, self.log.read_text(errors="replace")
        return re.search(r"is listening on http://127\.0\.0\.1:(\d+)\s", self.log.read_text(errors="replace"))

    def send(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        connection.request("POST", "/v1/chat/completions", json.dumps(request))
        return closing(connection)

    def chat(self, prompt, tokens, status=200):
        with self.send(chat_request(prompt, tokens)) as connection:
            return read_answer(connection, status)

    def chat_at_once(self, prompts, tokens):
        """The server stands still while they are sent, so that it cannot finish one before the next has come."""
        with ExitStack() as stack:
            self.process.send_signal(signal.SIGSTOP)
            connections = [stack.enter_context(self.send(chat_request(prompt, tokens))) for prompt in prompts]
            self.process.send_signal(signal.SIGCONT)
            return [read_answer(connection) for connection in connections]

    def stop(self):
        """Returns the lines at start-up. The trace is there afterwards."""
        self.process.terminate()
        assert self.process.wait(timeout=60) == 0, self.log.read_text(errors="replace")
        eventually(lambda: not any(map(is_running, self.workers)))
        return start_up_lines(self.log.read_text(errors="replace"))


@pytest.fixture(params=[1, 2], ids=["1 PE", "2 PEs"])
def pes(request):
    return request.param


@pytest.fixture
def serve(symfuse, stock, conda_server):
    return lambda *flags, pes: Server(symfuse, conda_server, stock.path(MODEL), *flags, pes=pes)


def chat_request(prompt, tokens):
    """A random model writes bytes that are no text, so a grammar keeps it to letters."""
    settings = {"max_tokens": tokens, "temperature": 0, "grammar": "root ::= [a-z]+", "ignore_eos": True}
    return {"messages": [{"role": "user", "content": prompt}], **settings}


def read_answer(connection, status=200):
    response = connection.getresponse()
    answer = json.load(response)
    assert response.status == status, answer
    return answer


def assert_is_the_greedy_answer(stock, prompt, tokens, answer):
    """Rounding may decide between two letters that are nearly as likely, so no other run need give the same text."""
    text = answer["choices"][0]["message"]["content"]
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


def test_a_killed_worker_fails_a_request_and_not_the_server(serve):
    server = serve(pes=2)
    (worker,) = server.workers
    os.kill(worker, signal.SIGKILL)
    eventually(lambda: not is_running(worker))
    assert "error" in server.chat("anyone-there", 5, status=500)
    server.stop()
    assert "PE 1 died" in server.log.read_text(errors="replace")
