"""Two hosts that are network namespaces, joined by a virtual cable, with a core each. They need no root."""

import os
import secrets
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from llama_programs import (
    CORES,
    CPU_LIBRARY_FOLDER,
    PROGRAMS,
    SYMFUSE,
    RunError,
    Side,
    Words,
    environment,
    on_cores,
    run,
)

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
RENDEZVOUS_PORT, RPC_PORT = 8766, 8767  # Below the ports that connections take, and hold after they close.


def wait_until(condition: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + 10
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(f"waited in vain for {what}")
        time.sleep(0.02)


@dataclass(frozen=True)
class Host:
    pid: int
    core: int
    address: str

    def enter(self) -> Words:
        """The words that put a command on this host, and end it when the benchmark ends in any way."""
        spaces = ["--target", self.pid, "--user", "--preserve-credentials", "--net", "--mount"]
        return ["nsenter", *spaces, "setpriv", "--pdeathsig", "TERM", *on_cores(self.core)]

    def run(self, command: str) -> str:
        return run([*self.enter(), *command.split()]).out

    @contextmanager
    def serving(self, *words: object) -> Iterator[None]:
        command = [str(word) for word in (*self.enter(), *words)]
        with tempfile.NamedTemporaryFile() as log:
            process = subprocess.Popen(command, env=environment(), stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            try:
                yield
            except RunError as error:
                raise RunError(f"{error}\n{self.address} said:\n{Path(log.name).read_text()[-2000:]}") from None
            finally:
                process.terminate()
                process.wait()


@contextmanager
def new_host(unshare: Words, index: int) -> Iterator[Host]:
    """The namespaces have no names. Their holder lives until its input closes, even if the benchmark is killed."""
    command = [*map(str, unshare), "--net", "--mount", "sh", "-c", "echo ready && exec cat"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout is not None
        if not holder.stdout.readline():
            raise RunError("this user may not make network namespaces")
        host = Host(holder.pid, CORES[index], ADDRESSES[index])
        host.run("mount -t sysfs sysfs /sys")  # UCX finds the interfaces there.
        host.run("ip link set lo up")
        yield host


@contextmanager
def two_hosts() -> Iterator[tuple[Host, Host]]:
    with (
        new_host(["unshare", "--map-root-user"], 0) as first,
        # In the same user namespace, whose root may join the two.
        new_host([*first.enter(), "unshare"], 1) as second,
    ):
        first.run(f"ip link add name cable type veth peer name cable netns {second.pid}")
        for host in (first, second):
            host.run(f"ip address add {host.address}/24 dev cable")
            host.run("ip link set cable up")
        state = "cat /sys/class/net/cable/operstate"
        wait_until(lambda: first.run(state) == second.run(state) == "up\n", "the cable")
        yield first, second


def symfuse_on(name: str, first: Host, second: Host, transport: str) -> Side:
    os.environ["SYMFUSE_TOKEN"] = secrets.token_hex()
    job: Words = ["env", f"SYMFUSE_TRANSPORT={transport}", SYMFUSE, "llama", "--pes", 2, "--local-pes", 1]
    job = [*job, "--rendezvous", f"tcp://{first.address}:{RENDEZVOUS_PORT}"]
    worker = [*job, "--first-pe", 1, "--ggml", CPU_LIBRARY_FOLDER / "libggml-cpu.so"]
    return Side(name, [*first.enter(), *job, "--"], 1, lambda: second.serving(*worker))


def rpc_on(name: str, first: Host, servers: list[Host]) -> Side:
    """The program runs on the first host."""

    @contextmanager
    def serving() -> Iterator[None]:
        with ExitStack() as stack:
            for host in servers:
                program = PROGRAMS / "ggml-rpc-server"
                stack.enter_context(host.serving(program, "-H", host.address, "-p", RPC_PORT, "-t", 1))
            wait_until(lambda: all(f":{RPC_PORT}" in host.run("ss -Hltn") for host in servers), "the RPC servers")
            yield

    endpoints = ",".join(f"{host.address}:{RPC_PORT}" for host in servers)
    return Side(name, first.enter(), 1, serving, ["--rpc", endpoints])
