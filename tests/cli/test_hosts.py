"""A job of four PEs on two hosts."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from conftest import PROGRAM, children, eventually

import namespaces

RENDEZVOUS = f"tcp://{namespaces.ADDRESSES[0]}:8766"
MOE = ["moe", "-M", 40, "-K", 300, "-N", 200, "--repeat", 2]
ENDLESS = ["moe", "-M", 256, "-K", 512, "-N", 64, "--repeat", 1000000]


@pytest.fixture
def hosts():
    namespaces.skip_unless_possible()
    pair = [namespaces.Host(), namespaces.Host()]
    namespaces.connect(pair)
    yield pair
    for host in pair:
        host.stop()


def start(symfuse, hosts, *words, rendezvous=RENDEZVOUS, env=None, order=(0, 1)):
    jobs = {}
    for index in order:
        place = ["--pes", 4, "--rendezvous", rendezvous, "--first-pe", 2 * index, "--local-pes", 2]
        options = {"env": {"SYMFUSE_TOKEN": "secret", **(env or {})}, "under": hosts[index].inside(symfuse.folder)}
        jobs[index] = symfuse.start(words[0], *place, *words[1:], **options)
    return [jobs[0], jobs[1]]


def finish(jobs, status=0):
    outputs = [job.communicate(timeout=120) for job in jobs]
    assert [job.returncode for job in jobs] == [status, status], outputs
    return outputs


def bytes_sent(host, interface="cable"):
    return int(host.run("cat", f"/sys/class/net/{interface}/statistics/tx_bytes"))


def start_endless(symfuse, hosts, **options):
    jobs = start(symfuse, hosts, *ENDLESS, **options)
    eventually(lambda: bytes_sent(hosts[1]) > 5_000_000)
    return jobs


@pytest.mark.parametrize("data_type", ["int8-fp16", "bf16"])
def test_the_moe_layer_gives_the_bits_of_one_host(symfuse, hosts, data_type):
    symfuse(*MOE, "--data-type", data_type, "--pes", 4, "--out", "one")
    for out, _ in finish(start(symfuse, hosts, *MOE, "--data-type", data_type, "--out", "two", "--json")):
        assert json.loads(out)["verified"] is True
    for pe in range(4):
        one, two = ((symfuse.folder / folder / f"output_{pe}.bin").read_bytes() for folder in ("one", "two"))
        assert one == two
        assert len(one) == 40 * 300 * 2


@pytest.mark.parametrize(
    "words",
    [
        "matmul-reduce-scatter -M 1500 -K 64 -N 700",
        "matmul-all-reduce -M 801 -K 33 -N 515",
        "all-gather-matmul -M 700 -K 40 -N 90",
        "allgather --count 1000000 --mode get",
    ],
)
def test_the_workloads_verify(symfuse, hosts, words):
    for out, _ in finish(start(symfuse, hosts, *words.split(), "--repeat", 1, "--json", order=(1, 0))):
        assert json.loads(out)["verified"] is True


@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_pes_of_one_host_keep_shared_memory_and_may_meet_over_ipv6(symfuse, hosts, transport):
    words = ["allgather", "--type", "uint8", "--count", 4_000_000, "--repeat", 1]
    rendezvous = f"tcp://[{namespaces.IPV6_ADDRESSES[0]}]:8766"
    finish(start(symfuse, hosts, *words, rendezvous=rendezvous, env={"SYMFUSE_TRANSPORT": transport}))
    crossing = 2 * 2 * 2 * 4_000_000  # A warm-up and a call, in which two PEs each send to two.
    assert crossing < bytes_sent(hosts[0]) < 1.1 * crossing
    assert bytes_sent(hosts[0], "lo") < 1_000_000


def test_a_hosts_own_name_stands_for_all_its_interfaces(symfuse, hosts):
    for index, address in enumerate(["127.0.1.1", namespaces.ADDRESSES[0]]):
        names = symfuse.folder / f"hosts{index}"
        names.write_text(f"{address} first-host\n")
        hosts[index].run("mount", "--bind", names, "/etc/hosts")
    finish(start(symfuse, hosts, *MOE, rendezvous="tcp://first-host:8766"))


def test_run_starts_a_program_on_each_host(symfuse, hosts):
    outputs = finish(start(symfuse, hosts, "run", symfuse.path, *MOE, "--json"))
    assert (json.loads(outputs[0][0])["pes"], outputs[1][0]) == (4, "")


@pytest.mark.parametrize("victims", [[1], [0, 1]], ids=["a PE", "a whole host"])
def test_a_killed_pe_is_an_error_on_all_others_within_two_seconds(symfuse, hosts, victims):
    jobs = start_endless(symfuse, hosts)
    pes = children(jobs[1], 2)
    killed = time.monotonic()
    for victim in victims:
        os.kill(pes[victim], signal.SIGKILL)
    outputs = finish(jobs, status=1)
    # The launchers would end a PE that had not noticed, but only after two seconds.
    assert time.monotonic() - killed < 2
    assert any(f"PE {2 + victim} died" in outputs[0][1] for victim in victims), outputs


def test_a_cut_link_is_an_error_by_the_deadline(symfuse, hosts):
    jobs = start_endless(symfuse, hosts, env={"SYMFUSE_TIMEOUT": "3"})
    hosts[1].run("ip", "link", "set", "cable", "down")
    cut = time.monotonic()
    (_, first), (_, second) = finish(jobs, status=1)
    assert time.monotonic() - cut < 3 + 4
    assert any(name in first for name in ("PE 2", "PE 3", "PEs 2 and 3")), first
    assert any(name in second for name in ("PE 0", "PE 1", "PEs 0 and 1")), second


def test_an_interface_that_leads_nowhere_is_an_error_at_the_start(symfuse, hosts):
    over_ucx = {"SYMFUSE_TRANSPORT": "ucx", "UCX_NET_DEVICES": "lo", "SYMFUSE_TIMEOUT": "5"}
    for _, err in finish(start(symfuse, hosts, *MOE, env=over_ucx), status=1):
        assert "UCX" in err or "SYMFUSE_INTERFACE" in err
    for _, err in finish(start(symfuse, hosts, *MOE, env={"SYMFUSE_INTERFACE": "lo"}), status=1):
        assert "PE 2: cannot reach PE 0 at 127.0.0.1:" in err
    for _, err in finish(start(symfuse, hosts, *MOE, env={"SYMFUSE_INTERFACE": "eth7"}), status=2):
        assert 'SYMFUSE_INTERFACE is "eth7", and this host has lo (127.0.0.1), cable (10.77.0.1)' in err
    for _, err in finish(start(symfuse, hosts, *MOE, env={"SYMFUSE_TRANSPORT": "shm"}), status=2):
        assert "PE 2: it cannot share memory with PE 0" in err


@pytest.mark.parametrize("transport", ["auto", "tls", "ucx"])
def test_a_job_on_one_host_listens_on_loopback_only(symfuse, hosts, transport):
    job = symfuse.start(*ENDLESS, env={"SYMFUSE_TRANSPORT": transport}, under=hosts[0].inside(symfuse.folder))
    pe = children(job, 2)[0]
    eventually(lambda: int(Path(f"/proc/{pe}/stat").read_text().rpartition(")")[2].split()[11]) > 50)
    listeners = [line.split()[3] for line in hosts[0].run("ss", "-Hltn").splitlines()]
    assert [address.rpartition(":")[0] for address in listeners] == ["127.0.0.1"] * (2 if transport == "ucx" else 0)
    with open(f"/proc/{pe}/maps") as maps:
        assert ("libucp" in maps.read()) == (transport == "ucx")


def test_containers_that_cannot_share_memory_fall_back_to_the_network(symfuse, hosts):
    place = ["--rendezvous", "tcp://127.0.0.1:8766", "--local-pes", 1, "--json"]
    inside = hosts[0].inside(symfuse.folder)
    container = ["unshare", "--pid", "--kill-child", "--mount-proc"]
    jobs = [symfuse.start(*MOE, *place, "--first-pe", pe, under=inside + container) for pe in range(2)]
    assert [json.loads(out)["verified"] for out, _ in finish(jobs)] == [True, True]


def test_openshmem_works_with_some_peers_mapped_and_some_not(hosts, tmp_path):
    def start_pe(pe):
        env = {"SYMFUSE_PE": str(pe), "SYMFUSE_PES": "4", "SYMFUSE_RENDEZVOUS": RENDEZVOUS, "SYMFUSE_TOKEN": "secret"}
        words = ["timeout", "110", *hosts[pe % 2].inside(tmp_path), PROGRAM.with_name("openshmem_test")]
        env = {**os.environ, **env, "EXPECTED_SHARED_PES": "2"}
        return subprocess.Popen(words, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    jobs = [start_pe(pe) for pe in range(4)]
    outputs = [job.communicate() for job in jobs]
    assert [job.returncode for job in jobs] == [0] * 4, outputs
    assert "chapters passed" in outputs[0][0]


def test_every_collective_works_on_pes_that_are_partly_neighbours(symfuse, hosts):
    program = symfuse.path.with_name("mixed_team")
    finish(start(symfuse, hosts, "run", program, env={"SYMFUSE_WORKSPACE": "300K"}))
