"""What a job between two hosts shows on their cable, whom it lets in, and which of their networks it takes."""

import hashlib
import hmac
import json
import re
import secrets
import struct
import subprocess
import sys
from contextlib import contextmanager

import pytest
from conftest import MPIRUN, eventually
from test_hosts import MOE, bytes_sent, finish, hosts, start, start_endless

import namespaces

__all__ = ["hosts"]

TOKEN = "a-token-that-must-not-travel"
MEGABYTES = ["allgather", "--type", "uint8", "--count", 300_000, "--repeat", 1]
CAPTURE = """
import select, socket, sys
tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
tap.bind(("cable", 0))
with open("capture", "wb") as file:
    print("ready", flush=True)
    while tap in select.select([tap, sys.stdin], [], [])[0]:
        file.write(tap.recv(1 << 17))
"""


@contextmanager
def capturing(host, folder):
    words = [*host.inside(folder), sys.executable, "-c", CAPTURE]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as tap:
        assert tap.stdout.readline() == "ready\n"
        yield


@pytest.mark.parametrize(("transport", "is_readable"), [("auto", False), ("ucx", True)])
def test_a_capture_holds_neither_the_data_nor_the_token(symfuse, hosts, transport, is_readable):
    words = ["matmul-all-reduce", "-M", 400, "-K", 32, "-N", 256, "--repeat", 1, "--out", "out"]
    with capturing(hosts[0], symfuse.folder):
        finish(start(symfuse, hosts, *words, env={"SYMFUSE_TOKEN": TOKEN, "SYMFUSE_TRANSPORT": transport}))
    capture = (symfuse.folder / "capture").read_bytes()
    result = min((symfuse.folder / "out").glob("*output*")).read_bytes()
    assert len(capture) > len(result)
    assert any(result[at : at + 16] in capture for at in range(0, len(result), 4096)) == is_readable
    assert TOKEN.encode() not in capture


def test_nothing_listens_once_all_are_connected_and_the_ports_can_be_chosen(symfuse, hosts):
    start_endless(symfuse, hosts, env={"SYMFUSE_PORTS": "7000-7001", "SYMFUSE_THREADS": "3"})
    assert [host.run("ss", "-Hltn") for host in hosts] == ["", ""]
    ends = sorted(line.split()[2] for line in hosts[0].run("ss", "-Htn", "state", "established").splitlines())
    assert ends == ["10.77.0.1:7000"] * 6 + ["10.77.0.1:7001"] * 6  # Three lanes to each of two peers.


def add_lone_network(host):
    host.run("ip", "link", "add", "name", "aaa", "type", "veth", "peer", "name", "aab")
    host.run("ip", "address", "add", "10.66.0.1/24", "dev", "aaa")
    for name in ("aaa", "aab"):
        host.run("ip", "link", "set", name, "up")


@pytest.fixture(params=["named first", "named second", "one is on one host"])
def two_networks(request):
    """The other network's interface is called aaa."""
    namespaces.skip_unless_possible()
    pair = [namespaces.Host(), namespaces.Host()]
    if request.param == "named second":
        namespaces.connect(pair, "aaa", 66)
    if request.param == "one is on one host":
        add_lone_network(pair[0])
    namespaces.connect(pair)
    if request.param == "named first":
        namespaces.connect(pair, "aaa", 66)
    yield pair
    for host in pair:
        host.stop()


@pytest.mark.parametrize("starts", [2, pytest.param(20, marks=pytest.mark.full)])
@pytest.mark.parametrize("transport", ["auto", "ucx"])
def test_every_start_takes_the_network_of_the_rendezvous(symfuse, two_networks, transport, starts):
    env = {"SYMFUSE_TOKEN": secrets.token_hex(16), "SYMFUSE_TRANSPORT": transport}
    for done in range(1, starts + 1):
        finish(start(symfuse, two_networks, *MEGABYTES, env=env))
        assert bytes_sent(two_networks[0]) > done * 2_400_000
    assert bytes_sent(two_networks[0], "aaa") < 10_000


@pytest.mark.parametrize("setting", ["aaa", "10.66.0.0/16", "fd66::/64"])
def test_a_setting_names_another(symfuse, hosts, setting):
    namespaces.connect(hosts, "aaa", 66)
    finish(start(symfuse, hosts, *MEGABYTES, env={"SYMFUSE_INTERFACE": setting}))
    assert bytes_sent(hosts[0], "aaa") > 2_400_000 > 10 * bytes_sent(hosts[0])


@pytest.mark.parametrize("named", ["aaa", "cable"])
def test_under_mpirun_the_job_needs_no_token_and_takes_the_launchers_network(symfuse, hosts, named):
    namespaces.connect(hosts, "aaa", 66)
    agent = symfuse.folder / "agent"
    rename = 'hostname second && exec sh -c "$1"'
    agent.write_text(f"#!/bin/sh\nshift\nexec {' '.join(hosts[1].enter)} unshare --uts sh -c '{rename}' sh \"$*\"\n")
    agent.chmod(0o700)
    launcher = [MPIRUN[0], "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", agent]
    launcher += ["--mca", "oob_tcp_if_include", named, "-H", "10.77.0.1:2,10.77.0.2:2", "-n", 4]
    assert symfuse.json(*MEGABYTES, "--json", under=[*hosts[0].inside(symfuse.folder), *launcher])["verified"] is True
    assert [bytes_sent(hosts[0], name) > 2_400_000 for name in ("aaa", "cable")] == [named == "aaa", named == "cable"]


def test_under_torchrun_two_hosts_need_the_token(symfuse, hosts):
    namespaces.connect(hosts, "aaa", 66)
    script = '"$@"; SYMFUSE_TOKEN=$RANK "$@"; SYMFUSE_TOKEN=secret "$@"'

    def torchrun(node):
        words = f"--no-python --nnodes 2 --node-rank {node} --master-addr 10.77.0.1 --master-port 8767".split()
        launcher = [sys.executable, "-m", "torch.distributed.run", *words, "sh", "-c", script, "sh"]
        return symfuse.start(*MEGABYTES, "--json", under=[*hosts[node].inside(symfuse.folder), *launcher])

    outputs = finish([torchrun(0), torchrun(1)])
    for _, err in outputs:
        assert re.search(r"PE 0 has no SYMFUSE_TOKEN.*openssl rand -hex 32", err)
        assert re.search(r"PE 1: PE 0 at 10\.77\.0\.1:\d+ has another key", err)
    assert json.loads(outputs[0][0])["verified"] is True
    assert bytes_sent(hosts[0]) > 600_000 > 10 * bytes_sent(hosts[0], "aaa")


def answer_to(rendezvous, release, pe, *options):
    """What PE 0 says to OpenSSL's own client, whose key Python has derived from the token."""
    identity = "symfuse rendezvous"
    stretched = hashlib.scrypt(TOKEN.encode(), salt=b"symfuse", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    key = hmac.digest(stretched, identity.encode(), "sha256").hex()
    words = ["openssl", "s_client", "-quiet", "-psk", key, "-psk_identity", identity, *options]
    hello = struct.pack("=II32sii", 1, 40, release.encode(), pe, 2)
    words += ["-connect", rendezvous.removeprefix("tcp://")]
    return subprocess.run(words, input=hello, capture_output=True, timeout=60, check=False).stdout


def test_the_rendezvous_speaks_tls_1_3_and_turns_away_a_wrong_release_or_number(symfuse, rendezvous):
    release = symfuse.json("info", "--json")["version"]
    place = ["--pes", 2, "--rendezvous", rendezvous, "--local-pes", 1]
    first = symfuse.start(*MOE, *place, env={"SYMFUSE_TOKEN": TOKEN})
    assert b"the job runs symfuse" in eventually(lambda: answer_to(rendezvous, "0.0.1", 1))
    assert b"the number 0 is taken" in answer_to(rendezvous, release, 0)
    assert b"PE 2 is out of range" in answer_to(rendezvous, release, 2)
    assert answer_to(rendezvous, release, 0, "-tls1_2") == b""
    finish([first, symfuse.start(*MOE, *place, "--first-pe", 1, env={"SYMFUSE_TOKEN": TOKEN})])


def test_info_names_an_rdma_card_and_how_to_use_it(symfuse, hosts):
    hosts[0].run("mount", "-t", "tmpfs", "none", "/sys/class")
    inside = hosts[0].inside(symfuse.folder)
    assert "rdma" not in symfuse("info", under=inside)[0]
    hosts[0].run("mkdir", "-p", "/sys/class/infiniband/mlx5_0/ports/1")
    assert re.search(r"rdma +mlx5_0:1 .*SYMFUSE_TRANSPORT=ucx", symfuse("info", under=inside)[0])
