"""The life of the workers, on the program's host and on another."""

import os
import signal
import time
from pathlib import Path

import pytest
from conftest import children, eventually, is_running
from test_hosts import RENDEZVOUS, bytes_sent

from .driver import PASSES, launcher_of, memory_of, start_up_lines, workers_of
from .model_files import write_hollow_model
from .models import LARGE, QWEN3MOE, of_size
from .server import PINNED_BUILD
from .tolerance import assert_same_bits

on_each_transport = pytest.mark.parametrize("transport", ["shm", "tls"])


def processor_seconds(pids):
    """Of all their threads."""
    fields = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return sum(int(each[11]) + int(each[12]) for each in fields) / os.sysconf("SC_CLK_TCK")


def launcher_and_workers(process):
    return [launcher_of(process), *workers_of(process, 2)]


def assert_all_end(pids):
    assert eventually(lambda: not any(map(is_running, pids)))


def start_endless(driver, **options):
    process = driver.start(QWEN3MOE, "--forever", **options)
    assert process.stdout.readline() == "running\n", process.communicate(timeout=60)
    return process


def assert_fails_within_two_seconds(process, saying):
    start = time.monotonic()
    process.wait(timeout=60)
    assert time.monotonic() - start < 2
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1, err
    assert saying in err
    assert err.count("so the program ends") == 1


@on_each_transport
def test_idle_workers_use_no_processor_and_outlive_the_timeout(driver, transport):
    expected = driver(QWEN3MOE).logits
    process = driver.start_paused(QWEN3MOE, pes=3, env={"SYMFUSE_TIMEOUT": "3", "SYMFUSE_TRANSPORT": transport})
    others = launcher_and_workers(process)
    time.sleep(0.5)  # They spin for a moment before they sleep.
    before = processor_seconds([process.pid, *others])
    time.sleep(4)
    assert processor_seconds([process.pid, *others]) - before < 0.1
    assert_same_bits(driver.finish(process).logits, expected)


@on_each_transport
def test_workers_end_with_the_program_in_silence(driver, transport):
    process = driver.start_paused(QWEN3MOE, pes=3, env={"SYMFUSE_TRANSPORT": transport})
    others = launcher_and_workers(process)
    assert driver.finish(process).err.count("symfuse:") == 1  # The line at start-up.
    assert_all_end(others)


@on_each_transport
@pytest.mark.parametrize("state", ["idle", "busy"])
def test_workers_end_when_the_program_is_killed(driver, transport, state):
    options = {"pes": 3, "env": {"SYMFUSE_TRANSPORT": transport}}
    process = driver.start_paused(QWEN3MOE, **options) if state == "idle" else start_endless(driver, **options)
    others = launcher_and_workers(process)
    process.kill()
    assert_all_end(others)


def test_workers_survive_a_ctrl_c_that_the_program_survives(driver):
    expected = driver(QWEN3MOE).logits
    process = driver.start_paused(QWEN3MOE, pes=3, process_group=0)
    os.killpg(process.pid, signal.SIGINT)
    assert_same_bits(driver.finish(process).logits, expected)


def test_workers_end_with_a_program_that_ctrl_c_ends(driver):
    # A shell's background jobs start with the signal ignored.
    process = start_endless(
        driver, pes=3, process_group=0, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    others = launcher_and_workers(process)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(timeout=60) == -signal.SIGINT
    assert_all_end(others)


@on_each_transport
@pytest.mark.parametrize("pe", [1, 2])
def test_a_killed_worker_ends_the_program_with_its_name(driver, transport, pe):
    process = start_endless(driver, pes=3, env={"SYMFUSE_TRANSPORT": transport})
    others = launcher_and_workers(process)
    os.kill(others[pe], signal.SIGKILL)
    assert_fails_within_two_seconds(process, saying=f"PE {pe} died")
    assert_all_end(others)


@on_each_transport
def test_a_worker_killed_while_the_model_loads_is_named(driver, tmp_path, transport):
    write_hollow_model(of_size(layers=6, width=4096, count=64), path := tmp_path / "hollow.gguf")
    process = driver.start(path, "--no-mmap", pes=2, env={"SYMFUSE_TRANSPORT": transport})
    (worker,) = workers_of(process, 1)
    eventually(lambda: memory_of(worker, "RssAnon") > 50e6)  # Of 640 MB.
    os.kill(worker, signal.SIGKILL)
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1, err
    assert err.count("PE 1 died") == 1


def start_remote_worker(driver, hosts, *flags):
    """Returns it, and the options that start the program on the other host. The worker cannot see the models."""
    hosts[1].run("mount", "-t", "tmpfs", "tmpfs", driver.stock.folder)
    env = {"SYMFUSE_TOKEN": "secret", "SYMFUSE_THREADS": "1"}
    words = ["llama", "--pes", 2, "--rendezvous", RENDEZVOUS, "--first-pe", 1, *flags]
    worker = driver.symfuse.start(*words, env=env, under=hosts[1].inside(driver.folder))
    job = ["--rendezvous", RENDEZVOUS, "--local-pes", 1]
    return worker, {"pes": 2, "job": job, "env": env, "under": hosts[0].inside(driver.folder)}


@pytest.mark.parametrize("flags", [[], ["--ggml", PINNED_BUILD.folder / "libggml-cpu.so"]], ids=["alone", "with ggml"])
def test_a_worker_on_another_host_holds_half_of_the_weights_and_needs_no_file(driver, hosts, flags):
    expected = driver(LARGE).logits
    worker, options = start_remote_worker(driver, hosts, *flags)
    run = driver(LARGE, **options)
    assert_same_bits(run.logits, expected)
    assert run.trace.calls("moe") == {"blk.0.ffn_down_exps.weight": PASSES}
    assert run.trace.events("attention")
    (line,) = start_up_lines(run.err)
    assert ("PE 1 was not given PE 0's build of ggml" in line.reasons) == (not flags)
    assert line.held == pytest.approx([line.taken / 2] * 2, rel=0.15)
    assert bytes_sent(hosts[0]) / 2**20 == pytest.approx(line.taken / 2, rel=0.15)
    assert worker.communicate(timeout=60) == ("", "")
    assert worker.returncode == 0


def test_a_killed_worker_on_another_host_ends_the_program_with_its_name(driver, hosts):
    worker, options = start_remote_worker(driver, hosts)
    process = start_endless(driver, **options)
    os.kill(children(worker, 1)[0], signal.SIGKILL)
    assert_fails_within_two_seconds(process, saying="PE 1 died")


def test_a_worker_on_another_host_ends_when_the_program_is_killed(driver, hosts):
    worker, options = start_remote_worker(driver, hosts)
    driver.start_paused(QWEN3MOE, **options).kill()
    assert worker.communicate(timeout=60) == ("", "")
    assert worker.returncode == 0


def test_a_worker_that_never_comes_fails_the_loading(driver, rendezvous):
    job = ["--rendezvous", rendezvous, "--local-pes", 1]
    process = driver.start(QWEN3MOE, pes=2, job=job, env={"SYMFUSE_TIMEOUT": "1"})
    _, err = process.communicate(timeout=60)
    assert process.returncode == 1, err
    assert f"waiting at {rendezvous}" in err
    assert "PE 1" in err


@pytest.mark.full
def test_a_pe_that_computes_is_not_silent(driver, tmp_path):
    write_hollow_model(of_size(layers=1, width=2**17, count=2), path := tmp_path / "hollow.gguf")
    env = {"SYMFUSE_TIMEOUT": "1", "SYMFUSE_ISA": "portable", "SYMFUSE_THREADS": "1"}
    run = driver(path, pes=2, tokens=(5,) * 512, env=env)
    assert max(event["dur"] for event in run.trace.events("moe", pe=1)) > 1e6  # A call outlasts the limit.
    assert run.err.count("symfuse:") == 1
