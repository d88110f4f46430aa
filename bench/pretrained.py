"""A pretrained MoE model's speed, accuracy and memory, as Transformers runs it and on symfuse.

Alone, this compares both in one process. Under `symfuse run` it leaves Transformers' own out.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import symfuse
import symfuse.transformers
from turns import header, row, speedup, take_turns

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
PROMPT_TOKENS, NEW_TOKENS, WINDOW = 128, 24, 512

Options = dict[str, Any]
BF16: Options = {"dtype": "bfloat16"}
ALL: Options = {"dtype": "float32", "layers": "all"}
ROUNDED: Options = {"quantize_activations": True}
NARROW_INT8: Options = {"quantize": "int8", "arithmetic": "narrow"}
TIMED = [BF16, BF16 | NARROW_INT8, ALL | {"quantize": "q8_0"} | ROUNDED]
CHOICES = [
    *TIMED,
    ALL | BF16 | {"quantize": "q8_0"} | ROUNDED,
    *(ALL | {"quantize": kind} for kind in ("q8_0", "int8", "fp8", "q4_0")),
    ALL | NARROW_INT8,
    ALL | {"quantize": "q4_0"} | ROUNDED,
]


def loaders(name: str, world: symfuse.Team, choices: Sequence[Options]) -> dict[str, Callable[[], Any]]:
    types = ("float32", "bfloat16") if world.size == 1 else ()
    ways = {
        f"Transformers, {dtype}": partial(AutoModelForCausalLM.from_pretrained, name, dtype=dtype) for dtype in types
    }
    for options in choices:
        words = ", ".join(f"{key}={value}" for key, value in options.items())
        ways[words] = partial(symfuse.transformers.from_pretrained, name, world, **options)
    return dict(ways)


def text_ids(name: str, count: int) -> torch.Tensor:
    """The start of the Python language reference, as the standard library holds it for `help()`."""
    text = "\n\n".join(topics.values())[: 16 * count]
    return AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[:, :count]


def speed(name: str, world: symfuse.Team, rounds: int) -> None:
    models = {way: load() for way, load in loaders(name, world, TIMED).items()}
    ids = text_ids(name, PROMPT_TOKENS)
    prompt = take_turns({way: partial(model, ids, logits_to_keep=1) for way, model in models.items()}, rounds)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    new = take_turns({way: partial(model.generate, ids[:, :1], **lengths) for way, model in models.items()}, rounds)
    if world.pe != 0:
        return
    first = next(iter(models))
    header("model", "prompt, tokens/s", "over the first", "generation, tokens/s", "over the first")
    for way in models:
        rates = PROMPT_TOKENS / statistics.median(prompt[way]), NEW_TOKENS / statistics.median(new[way])
        row(
            way,
            f"{rates[0]:.0f}",
            speedup(prompt[way], prompt[first]),
            f"{rates[1]:.1f}",
            speedup(new[way], new[first]),
        )


def perplexity(name: str, world: symfuse.Team, windows: int) -> None:
    """Also how far each model's probabilities for the next token are from those of Transformers' own in fp32."""
    ids = text_ids(name, windows * WINDOW).view(windows, 1, WINDOW)

    def log_probabilities(model: Any) -> torch.Tensor:
        return torch.cat([model(window).logits[0, :-1].float().log_softmax(-1) for window in ids])

    exact = log_probabilities(AutoModelForCausalLM.from_pretrained(name, dtype="float32"))
    if world.pe == 0:
        header("model", "perplexity", "KL divergence", "same likeliest token")
    for way, load in loaders(name, world, CHOICES).items():
        ours = log_probabilities(load())
        loss = nll_loss(ours, ids[..., 1:].flatten()).item()
        divergence = kl_div(ours, exact, reduction="batchmean", log_target=True).item()
        agreement = (ours.argmax(-1) == exact.argmax(-1)).float().mean().item()
        if world.pe == 0:
            row(way, f"{math.exp(loss):.3f}", f"{divergence:.5f}", f"{agreement:.1%}")


def memory(name: str, world: symfuse.Team) -> None:
    def mebibytes(field: str) -> float:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    with torch.device("meta"):  # This also imports the model's code, which is not its memory.
        outline = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name))
    experts = [weight.nbytes / 2**20 for key, weight in outline.named_parameters() if ".experts." in key]
    dense = sum(weight.nbytes for weight in outline.parameters()) / 2**20 - sum(experts)
    before = mebibytes("VmRSS")
    symfuse.transformers.from_pretrained(name, world)
    peak = world.all_reduce(torch.tensor(mebibytes("VmHWM") - before), op="max").item()
    if world.pe == 0:
        header("PEs", "dense, MiB", "own experts", "one layer", "their sum", "peak growth")
        parts = dense, sum(experts) / world.size, sum(experts[:2])
        row(world.size, *(f"{size:.0f}" for size in (*parts, sum(parts), peak)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "perplexity", "memory"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=int, default=5, help="samples of each contender's speed (5)")
    parser.add_argument("--windows", type=int, default=2, help=f"runs of {WINDOW} tokens for the perplexity (2)")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    with symfuse.init() as world, torch.no_grad():
        if arguments.what == "speed":
            speed(arguments.model, world, arguments.rounds)
        elif arguments.what == "perplexity":
            perplexity(arguments.model, world, arguments.windows)
        else:
            memory(arguments.model, world)


if __name__ == "__main__":
    main()
