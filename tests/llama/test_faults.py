"""llama-server when its workers are killed, stopped or cut off."""

import json
import os
import random
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest
from conftest import eventually
from test_hosts import RENDEZVOUS

from .driver import only_child
from .models import QWEN3MOE
from .server import CONDA_BUILD, Server, chat_request, text_of

PROMPT, TOKENS = "the-same-question", 60
FLAGS = ["--ctx-size", 32768, "--parallel", 1]
LIMIT = 3  # Seconds, as SYMFUSE_TIMEOUT.
IMPATIENT = {"SYMFUSE_TIMEOUT": str(LIMIT)}


@pytest.fixture
def serve(start_server, stock):
    def serve(pes=2, **options):
        return start_server("--model", stock.path(QWEN3MOE), *FLAGS, pes=pes, **options).find_workers()

    return serve


def ask(server):
    return text_of(server.chat(PROMPT, TOKENS, cache_prompt=False))


@contextmanager
def decoding(server, tokens=30000):
    """Gives the pieces of an answer that is under way."""
    request = chat_request(PROMPT, tokens) | {"stream": True, "cache_prompt": False}
    with server.send(request) as connection, connection.getresponse() as response:
        events = (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))
        pieces = (event["choices"][0]["delta"].get("content") or "" for event in events)
        yield next(piece for piece in pieces if piece), pieces


def assert_ends_naming(server, pe, seconds):
    assert server.wait_for_end(seconds) == 1, server.output()
    named = {int(number) for line in server.said() for number in re.findall(r"PE (\d+)", line)}
    assert named - {0} == {pe}, server.said()


def run_trial(folder, build, model, expected, seed):
    """Returns what it did, and when."""
    choose = random.Random(seed)
    fault, phase = ["kill", "pause", "stop"][seed % 3], ["loading", "decoding", "idling"][seed // 3 % 3]
    pes, transport = choose.choice([2, 3]), choose.choice(["shm", "shm", "tls"])
    pe = choose.randrange(1, pes)
    env = {"SYMFUSE_TRANSPORT": transport} | (IMPATIENT if fault == "stop" else {})
    with ExitStack() as stack:
        server = stack.enter_context(closing(Server(folder, build, "--model", model, *FLAGS, pes=pes, env=env)))
        victim = server.find_workers().workers[pe - 1]
        if phase != "loading":
            server.wait_until_ready()
        if phase == "decoding":
            first, rest = stack.enter_context(decoding(server, 400 if fault == "pause" else 30000))
        time.sleep(choose.random() ** 2 * (0.3 if phase == "idling" else 0.06))
        os.kill(victim, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        if phase == "loading" and "listening on" in server.output():
            phase = "idling"

        if fault != "pause":
            assert_ends_naming(server, pe, 2 if fault == "kill" else LIMIT + 3)
            return fault, phase
        time.sleep(choose.uniform(0, 1))
        os.kill(victim, signal.SIGCONT)
        if phase == "decoding":
            assert first + "".join(rest) == expected
        assert ask(server.wait_until_ready()) == expected[:TOKENS]
        server.stop()
        assert server.said() == []
        return fault, phase


def test_after_any_kill_or_stop_the_server_answers_rightly_or_ends_in_time_with_the_name(
    start_server, build, stock, tmp_path
):
    """SYMFUSE_FAULT_TRIALS is the number of trials. Nine in a row have each fault in each phase."""
    model = stock.path(QWEN3MOE)
    alone = start_server("--model", model, *FLAGS, pes=1).wait_until_ready()
    expected = text_of(alone.chat(PROMPT, 400))
    alone.stop()

    def trial(seed):
        (folder := tmp_path / f"seed-{seed}").mkdir()
        try:
            return run_trial(folder, build, model, expected, seed)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{(folder / 'server.log').read_text(errors='replace')[-2000:]}")
            raise

    with ThreadPoolExecutor(3) as pool:  # Trials mostly wait.
        print(Counter(pool.map(trial, range(int(os.environ.get("SYMFUSE_FAULT_TRIALS", 9))))))


def test_the_server_ends_when_the_launcher_of_its_workers_is_killed(serve):
    server = serve().wait_until_ready()
    os.kill(server.launcher, signal.SIGKILL)
    assert_ends_naming(server, 1, 2)


def test_a_worker_that_alone_gets_sigterm_has_died(serve):
    server = serve().wait_until_ready()
    os.kill(server.workers[0], signal.SIGTERM)
    assert_ends_naming(server, 1, 2)


@pytest.mark.full
def test_by_default_a_silent_worker_is_named_within_10_s_and_the_end_comes_after_60(serve):
    server = serve().wait_until_ready()
    with decoding(server):
        os.kill(server.workers[0], signal.SIGSTOP)
        start = time.monotonic()
        assert "PE 1 has been silent" in eventually(server.said)[0]
        assert time.monotonic() - start < 10
        assert_ends_naming(server, 1, 65)
    assert 59 < time.monotonic() - start < 65


def test_a_silent_worker_is_named_before_the_end_and_may_come_back(serve):
    server = serve(env={"SYMFUSE_TIMEOUT": "4"}).wait_until_ready()
    expected = ask(server)
    os.kill(server.workers[0], signal.SIGSTOP)
    eventually(server.said)
    os.kill(server.workers[0], signal.SIGCONT)
    eventually(lambda: len(server.said()) > 1)
    assert ask(server) == expected
    server.stop()
    assert server.said() == ["PE 1 has been silent for 2 s", "PE 1 answers again"]


@pytest.mark.parametrize("stopped", ["all", pytest.param("the server", marks=pytest.mark.full)])
def test_a_job_that_is_stopped_beyond_the_limit_and_continued_goes_on(serve, stopped):
    """Ctrl-Z stops only the server."""
    server = serve(env=IMPATIENT).wait_until_ready()
    expected = ask(server)
    pids = [server.process.pid, *([server.launcher, *server.workers] if stopped == "all" else [])]
    with decoding(server, 400) as (first, rest):
        for pid in reversed(pids):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(LIMIT + 0.5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
            time.sleep(0.2)
        text = first + "".join(rest)
    assert (len(text), text[:TOKENS]) == (400, expected)
    server.stop()
    assert server.said() == []


@pytest.mark.parametrize("busy", [pytest.param(False, marks=pytest.mark.full), True], ids=["idle", "decoding"])
def test_sigterm_ends_a_server_whose_workers_are_stopped(serve, busy):
    server = serve().wait_until_ready()
    ask(server)
    time.sleep(0.3)
    with decoding(server) if busy else ExitStack():
        for pid in (server.launcher, *server.workers):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.1)
        server.process.terminate()
        assert server.wait_for_end(5) in (0, -signal.SIGTERM)
    assert not any("died" in line for line in server.said()), server.said()


def test_sigterm_ends_a_server_that_is_the_first_process_of_a_container(start_server, stock):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
    server = start_server("--model", stock.path(QWEN3MOE), *FLAGS, pes=2, under=container).wait_until_ready()
    time.sleep(0.3)
    first = only_child(server.process.pid)
    with decoding(server):
        os.kill(only_child(only_child(first)), signal.SIGSTOP)
        os.kill(first, signal.SIGTERM)
        assert server.process.wait(timeout=5) in (0, 128 + signal.SIGTERM)


def test_sigterm_ends_a_program_that_handles_it_and_waits_for_other_hosts(symfuse, conda_server, stock, rendezvous):
    job = "--pes", 2, "--local-pes", 1, "--rendezvous", rendezvous, *CONDA_BUILD.words("llama-cli")
    process = symfuse.start("llama", *job, "--model", stock.path(QWEN3MOE))
    assert any("waiting at" in line for line in process.stderr)
    process.terminate()
    assert process.wait(timeout=5) == -signal.SIGTERM


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "decoding"])
def test_sigterm_to_every_process_blames_nobody(serve, busy):
    """As systemd stops a service."""
    server = serve(pes=3).wait_until_ready()
    time.sleep(0.3)
    with decoding(server) if busy else ExitStack():
        for pid in (*server.workers, server.process.pid, server.launcher):
            os.kill(pid, signal.SIGTERM)
        assert server.wait_for_end(5) in (0, -signal.SIGTERM)
    assert not any("died" in line for line in server.said()), server.said()


def test_a_stopped_worker_ends_when_the_server_is_killed(serve):
    server = serve().wait_until_ready()
    os.kill(server.workers[0], signal.SIGSTOP)
    server.process.kill()
    assert server.wait_for_end(5) == -signal.SIGKILL


def test_a_cut_link_ends_both_hosts_and_each_names_the_other(start_server, symfuse, stock, hosts):
    env = {"SYMFUSE_TOKEN": "secret", "SYMFUSE_TIMEOUT": "4"}
    inside = [host.inside(symfuse.folder) for host in hosts]
    job = ["--rendezvous", RENDEZVOUS, "--local-pes", 1]
    server = start_server("--model", stock.path(QWEN3MOE), *FLAGS, pes=2, job=job, env=env, under=inside[0])
    worker = symfuse.start("llama", "--pes", 2, "--rendezvous", RENDEZVOUS, "--first-pe", 1, env=env, under=inside[1])
    server.wait_until_ready()
    hosts[1].run("ip", "link", "set", "cable", "down")
    assert_ends_naming(server, 1, 8)
    assert "PE 1" in server.said()[-1]
    _, err = worker.communicate(timeout=8)
    assert worker.returncode == 1
    assert "PE 0 has been silent for 4 s" in err
