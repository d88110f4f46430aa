"""symfuse's attention in a pretrained model: the error of each cache type, or the speed beside PyTorch's attention."""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor
from torch.nn.functional import kl_div, scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.utils import logging

import symfuse
import symfuse.transformers
from pretrained import MODEL, NEW_TOKENS, text_ids
from symfuse._kv_cache import KvType
from turns import header, row, speedup, take_turns

# From q, k and v as [tokens, heads, size] and the scale, to the output and the k and v that were stored.
Way = Callable[[Tensor, Tensor, Tensor, float], tuple[Tensor, Tensor, Tensor]]


def in_pytorch(dtype: torch.dtype, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = (each.to(dtype).transpose(0, 1)[None] for each in (q, k, v))
    out = scaled_dot_product_attention(query, key, value, is_causal=True, scale=scale, enable_gqa=True)
    return out[0].transpose(0, 1), k.to(dtype), v.to(dtype)


def in_cache(
    world: symfuse.Team, kind: KvType, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    tokens, kv_heads, size = k.shape
    cache = symfuse.KvCache(world, capacity=tokens, kv_heads=kv_heads, key_size=size, key_type=kind)
    cache.write(range(tokens), k, v)
    return cache.attend(q, [(tokens, range(tokens))], scale=scale), *cache.read(range(tokens), dtype=torch.float32)


def error(name: str, world: symfuse.Team, tokens: int) -> None:
    """The errors are relative, against fp64, and those of the median layer and of the worst."""
    ids = text_ids(name, tokens)
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def log_probabilities() -> Tensor:
        return model(ids).logits[0].log_softmax(-1, torch.float64)

    exact = log_probabilities()

    def measure(label: str, way: Way) -> None:
        of_arithmetic: list[float] = []
        of_all: list[float] = []

        def attend(_module: Any, *states: Tensor, scaling: float, **_: Any) -> tuple[Tensor, None]:
            q, k, v = (each[0].transpose(0, 1) for each in states[:3])
            out, *stored = way(q, k, v, scaling)
            for errors, (keys, values) in ((of_arithmetic, stored), (of_all, (k, v))):
                expected = in_pytorch(torch.float64, q, keys, values, scaling)[0]
                errors.append(((out - expected).norm() / expected.norm()).item())
            return out[None].float(), None

        AttentionInterface.register("measured", attend)
        model.set_attn_implementation("measured")
        divergence = kl_div(log_probabilities(), exact, reduction="batchmean", log_target=True)
        cells = (f"{statistics.median(errors):.0e}; {max(errors):.0e}" for errors in (of_arithmetic, of_all))
        row(label, *cells, f"{divergence:.0e}")

    header("cache", "error on the cache's values", "with the cache's rounding", "KL divergence")
    for kind in get_args(KvType):
        measure(kind, partial(in_cache, world, kind))
    measure("PyTorch in bf16", partial(in_pytorch, torch.bfloat16))


def speed(name: str, world: symfuse.Team, tokens: int, dtype: str, rounds: int) -> None:
    """All other layers are on symfuse, in q8_0."""
    ids = text_ids(name, tokens)
    model = symfuse.transformers.from_pretrained(
        name, world, dtype=dtype, layers="all", quantize="q8_0", quantize_activations=True
    )
    caches = {}

    def read_prompt(attention: str) -> None:
        model.set_attn_implementation(attention)
        caches[attention] = model(ids, logits_to_keep=1).past_key_values

    def generate(attention: str) -> None:
        model.set_attn_implementation(attention)
        for token in ids[:, :NEW_TOKENS].split(1, dim=1):
            model(token, past_key_values=caches[attention])
        caches[attention].crop(-NEW_TOKENS)

    header("step", "symfuse, tokens/s", "sdpa", "speed ratio")
    for label, step, count in (("prompt", read_prompt, tokens), ("generation", generate, NEW_TOKENS)):
        ours, theirs = take_turns({way: partial(step, way) for way in ("symfuse", "sdpa")}, rounds).values()
        row(label, *(f"{count / statistics.median(each):.1f}" for each in (ours, theirs)), speedup(ours, theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["error", "speed"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=2048, help="the length of the context (2048)")
    parser.add_argument("--dtype", default="float32", help="of the model whose speed is measured (float32)")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each contender's speed (3)")
    arguments = parser.parse_args()
    logging.disable_progress_bar()
    with symfuse.init() as world, torch.no_grad():
        if arguments.what == "error":
            error(arguments.model, world, arguments.tokens)
        else:
            speed(arguments.model, world, arguments.tokens, arguments.dtype, arguments.rounds)


if __name__ == "__main__":
    main()
