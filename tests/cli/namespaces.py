"""Hosts that are network namespaces, joined by a virtual cable. They have no names, and end with their processes."""

import os
import shutil
import subprocess

import pytest
from conftest import eventually

ADDRESSES = ["10.77.0.1", "10.77.0.2"]
IPV6_ADDRESSES = ["fd77::1", "fd77::2"]


class Host:
    def __init__(self):
        # It lives until its input closes, even if the test is killed.
        self.holder = subprocess.Popen(["unshare", "--net", "--mount", "cat"], stdin=subprocess.PIPE)
        ours = os.readlink("/proc/self/ns/net")
        eventually(lambda: os.readlink(f"/proc/{self.holder.pid}/exe").endswith("/cat"))
        assert os.readlink(f"/proc/{self.holder.pid}/ns/net") != ours
        self.enter = ["nsenter", "--target", str(self.holder.pid), "--net", "--mount"]
        self.run("mount", "-t", "sysfs", "sysfs", "/sys")  # UCX finds the interfaces there.
        self.run("ip", "link", "set", "lo", "up")

    def run(self, *words):
        return subprocess.run([*self.enter, *words], check=True, capture_output=True, text=True).stdout

    def inside(self, folder):
        """The words that put a command on this host."""
        return [*self.enter, f"--wd={folder}"]

    def stop(self):
        self.holder.communicate()


def skip_unless_possible():
    for tool in ("unshare", "nsenter", "ip", "ss"):
        if shutil.which(tool) is None:
            pytest.skip(f"network namespaces need {tool}")
    words = ["unshare", "--net", "--mount", "sh", "-c"]
    script = "ip link add name one type veth peer name two && mount -t sysfs sysfs /sys"
    attempt = subprocess.run([*words, script], capture_output=True, text=True, check=False)
    if attempt.returncode != 0:
        pytest.skip(f"no rights to make network namespaces: {attempt.stderr.strip()}")


def connect(hosts, name="cable", network=77):
    first, second = hosts
    first.run(*f"ip link add name {name} type veth peer name {name} netns {second.holder.pid}".split())
    for number, host in enumerate(hosts, 1):
        host.run("ip", "address", "add", f"10.{network}.0.{number}/24", "dev", name)
        host.run("ip", "address", "add", f"fd{network}::{number}/64", "dev", name, "nodad")
        host.run("ip", "link", "set", name, "up")
    for host in hosts:
        eventually(lambda host=host: host.run("cat", f"/sys/class/net/{name}/operstate") == "up\n")
