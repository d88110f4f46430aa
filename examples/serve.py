"""Serves an MoE model from PE 0, with Transformers' continuous batching, while the other PEs serve their experts.

symfuse run -n 2 python serve.py
echo "Why is the sky blue?" | nc localhost 8000

A client sends one line and reads the answer as it grows. Hanging up cancels the request, and Ctrl-C ends the server.
"""

import argparse
import asyncio
import itertools
import signal
from typing import Any

from tokenizers.decoders import DecodeStream
from transformers import AutoTokenizer, ContinuousBatchingConfig

import symfuse.transformers

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct", help="a name or a folder")
parser.add_argument("--quantize", choices=["q8_0", "q4_0", "fp8", "int8"])
parser.add_argument("--max-new-tokens", type=int, default=500)
parser.add_argument("--port", type=int, default=8000, help="on 127.0.0.1; 0 takes any free one")
arguments = parser.parse_args()

ENDINGS = signal.SIGINT, signal.SIGTERM
MAX_PROMPT_TOKENS = 8192
request_ids = map(str, itertools.count())


def tokens_of(prompt: str) -> list[int]:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    return list(tokenizer(prompt).input_ids)


async def stream(prompt: list[int], writer: asyncio.StreamWriter) -> None:
    results: asyncio.Queue[Any] = asyncio.Queue()
    request, text, sent = next(request_ids), DecodeStream(skip_special_tokens=True), 0
    manager.register_result_handler(request, results.put_nowait)
    manager.add_request(prompt, request, arguments.max_new_tokens, streaming=True)
    try:
        while True:
            result = await results.get()
            for token in result.generated_tokens[sent:]:
                writer.write((text.step(tokenizer.backend_tokenizer, token) or "").encode())
                sent += 1
            if result.error or result.is_finished():
                writer.write(f"\nerror: {result.error}\n".encode() if result.error else b"\n")
                return
            await writer.drain()
    except ConnectionError:
        manager.cancel_request(request)
        print(f"Request {request} was cancelled.", flush=True)


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    try:
        prompt = tokens_of((await reader.readline()).decode().strip())
        if not 0 < len(prompt) <= MAX_PROMPT_TOKENS:
            raise ValueError(f"the prompt has {len(prompt)} tokens, expected 1 to {MAX_PROMPT_TOKENS}")
        await stream(prompt, writer)
    except (ValueError, ConnectionError) as error:
        writer.write(f"error: {error}\n".encode())
    finally:
        writer.close()


async def listen() -> None:
    for ending in ENDINGS:
        asyncio.get_running_loop().add_signal_handler(ending, lambda: manager.stop(hard_stop=True))
    server = await asyncio.start_server(answer, "127.0.0.1", arguments.port, limit=1 << 20)
    print(f"Listening on port {server.sockets[0].getsockname()[1]}", flush=True)
    while manager.is_running():  # It also stops if a PE is lost.
        await asyncio.sleep(0.2)
    server.close()


world = symfuse.init()
model = symfuse.transformers.from_pretrained(
    arguments.model, world, quantize=arguments.quantize, layers="all", batch="own"
)
if world.pe == 0:
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    cache = ContinuousBatchingConfig(num_blocks=128, max_batch_tokens=512)  # Or it would take most of the memory.
    manager = model.init_continuous_batching(continuous_batching_config=cache)
    manager.start()
    try:
        asyncio.run(listen())
    finally:
        manager.stop(hard_stop=True)  # Its thread would keep the job alive.
else:
    for ending in ENDINGS:  # They end when PE 0 does.
        signal.signal(ending, signal.SIG_IGN)
symfuse.transformers.serve(model)
world.close()
