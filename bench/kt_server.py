"""Runs kt-kernel's layer for GGUF experts on behalf of bench_formats, which starts it: see kt_layer.h.

It takes messages from the socket on its standard input, each after its length in 8 bytes. First come gate_up and down.
Then an empty message announces a batch, as its tokens and their routing weights. Any other message holds the expert
ids of one or more calls, and the answer to it is the first token's output in the last call.
"""

import argparse
import importlib.util
import os
import socket
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

VARIANTS = {"avx2": "avx2", "avxvnni": "avx2", "avx512": "avx512_vnni", "avx512bf16": "avx512_bf16", "amx": "amx"}
# Its caller spins while the workers compute, and has no core to spare here. Of 0, 5 and 19, this is the fastest.
CALLER_NICENESS = 5


def load_extension(folder: Path, isa: str) -> Any:
    """The package around it would import PyTorch, only to take the addresses of tensors."""
    path = next(folder.glob(f"kt_kernel/_kt_kernel_ext_{VARIANTS[isa]}.*.so"))
    spec = importlib.util.spec_from_file_location("kt_kernel_ext", path)
    assert spec is not None
    return importlib.util.module_from_spec(spec)


def receive(channel: socket.socket) -> Bytes:
    def exactly(count: int) -> Bytes:
        data = np.empty(count, np.uint8)
        rest = data.data
        while rest:
            got = channel.recv_into(rest)
            if got == 0:
                raise SystemExit
            rest = rest[got:]
        return data

    return exactly(int(exactly(8).view(np.int64)[0]))


def load_layer(kt: Any, pool: Any, arguments: argparse.Namespace, gate: Bytes, up: Bytes, down: Bytes) -> Any:
    """It reads the matrices where they are, so they must outlive it. NumPy has put them on huge pages."""
    config = kt.moe.MOEConfig(arguments.experts, arguments.slots, arguments.hidden, arguments.intermediate)
    config.pool = pool.backend_
    config.m_block, config.group_min_len = 32, 10  # As its own wrapper sets them.
    config.max_len = config.group_max_len = arguments.most_tokens
    config.gate_proj, config.up_proj, config.down_proj = (matrix.ctypes.data for matrix in (gate, up, down))
    config.gate_type = config.up_type = config.down_type = getattr(kt.kvcache.ggml_type, arguments.format.upper())
    config.hidden_type = kt.kvcache.ggml_type.FP32
    layer = kt.moe.MOE(config)
    layer.load_weights()
    return layer


def serve(layer: Any, hidden: int, slots: int, channel: socket.socket) -> None:
    while True:
        message = receive(channel)
        if message.size == 0:
            x, weights = receive(channel).view(np.float32).reshape(-1, hidden), receive(channel)
            out, tokens = np.zeros_like(x), np.array([len(x)], np.int32)
            continue
        for ids in message.view(np.int32).astype(np.int64).reshape(-1, len(x), slots):
            layer.forward(tokens.ctypes.data, slots, *(array.ctypes.data for array in (ids, weights, x, out)), False)
        channel.sendall(out[0].tobytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where kt-kernel is installed")
    parser.add_argument("isa", choices=VARIANTS)
    parser.add_argument("format")
    for name in ("threads", "experts", "hidden", "intermediate", "slots", "most_tokens"):
        parser.add_argument(name, type=int)
    arguments = parser.parse_args()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # It prints as it loads.
    channel = socket.socket(fileno=0)
    kt = load_extension(arguments.folder, arguments.isa)
    pool = kt.CPUInfer(arguments.threads)
    gate, up = np.ascontiguousarray(receive(channel).reshape(arguments.experts, 2, -1).swapaxes(0, 1))
    down = receive(channel)
    layer = load_layer(kt, pool, arguments, gate, up, down)
    os.nice(CALLER_NICENESS)  # On Linux, this thread's alone.
    serve(layer, arguments.hidden, arguments.slots, channel)


if __name__ == "__main__":
    main()
