"""One job of generation.py. For each line "PROMPT NEW" that PE 0 reads, it prints the tokens per second."""

import json
import sys
import time

import torch
from transformers.utils import logging

import symfuse.transformers


def seconds(prompt: int, new: int) -> float:
    """As in llama-bench: random tokens, an empty cache, no token that ends the text, and the last logits alone."""
    ids = torch.randint(model.config.vocab_size, (1, max(prompt, 1)), generator=torch.Generator().manual_seed(0))
    start = time.perf_counter()
    if prompt:
        model(ids, logits_to_keep=1)
    else:
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False)
    return time.perf_counter() - start


request = json.loads(sys.argv[1])
logging.disable_progress_bar()
with symfuse.init(timeout=0) as world, torch.inference_mode():
    model = symfuse.transformers.from_pretrained(request["name"], world, **request["options"])
    model.generation_config.eos_token_id = None
    if request["compiled"]:
        model.generation_config.cache_implementation = "static"
        model.forward = torch.compile(model.forward, fullgraph=True)
    while True:
        words = sys.stdin.readline().split() if world.pe == 0 else []
        prompt, new = world.broadcast(torch.tensor([int(word) for word in words] or [0, 0]), 0).tolist()
        if prompt + new == 0:
            break
        best = min(seconds(prompt, new) for _ in range(2))
        if world.pe == 0:
            print((prompt + new) / best, flush=True)
