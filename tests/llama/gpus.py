"""What stands in for GPUs: the device of paced_gpu.cpp, and llama.cpp's RPC server on loopback."""

import json
import socket
import subprocess
from collections import Counter
from contextlib import contextmanager

from conftest import ROOT, eventually

from .driver import BACKEND


class PacedGpus:
    def __init__(self, folder):
        self.log = folder / "gpu.jsonl"

    def env(self, share="auto", **settings):
        """For a run whose log this then reads."""
        self.log.unlink(missing_ok=True)
        own = {f"PACED_GPU_{name.upper()}": str(value) for name, value in {"log": self.log, **settings}.items()}
        return own | {"GGML_BACKEND_PATH": str(BACKEND.with_name("libggml-paced.so")), "SYMFUSE_GPU_SHARE": str(share)}

    def lines(self, key):
        return [line for line in map(json.loads, self.log.read_text().splitlines()) if key in line]

    def holders(self):
        return {line["holds"]: line["device"] for line in self.lines("holds")}

    def rows(self):
        """That the GPUs have multiplied by each weight. ggml's scheduler puts # around the name of a copy."""
        rows = Counter()
        for line in self.lines("product"):
            rows[line["product"].split("#")[1] if "#" in line["product"] else line["product"]] += line["rows"]
        return rows

    def most_bytes(self):
        return max(line["used"] for line in self.lines("used"))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def rpc_server():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    words = [ROOT / "build-llama/bin/ggml-rpc-server", "--host", "127.0.0.1", "--port", str(port), "--threads", "1"]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            eventually(lambda: is_listening(port))
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
