"""Loads a model with only this PE's share of the weights that symfuse packs.

Transformers loads all the others. One number stands in for each weight that it is not to read.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.utils import GENERATION_CONFIG_NAME, logging

from symfuse._arrays import dtype_name, reject
from symfuse._calls import collective, on_this_pe_alone
from symfuse._errors import bad_argument
from symfuse._placement import Placement
from symfuse._team import Team
from symfuse._weight import Arithmetic, Quantization
from symfuse.transformers._checkpoint import Checkpoint
from symfuse.transformers._configuration import build_outline, read_configuration, take_quantization
from symfuse.transformers._conversion import Conversion, Unread
from symfuse.transformers._dense import packable_layers
from symfuse.transformers._experts import MERGE_IT_FIRST, Projection, find_experts
from symfuse.transformers._matrices import FLOATS, Matrix
from symfuse.transformers._options import Batch, Layers, Options
from symfuse.transformers._schemes import read_scheme
from symfuse.transformers._sources import Sources

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@collective("from_pretrained")
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    world: Team,
    *,
    quantize: Quantization | None = None,
    quantize_activations: bool = False,
    arithmetic: Arithmetic = "standard",
    layers: Layers = "experts",
    placement: Placement | None = None,
    batch: Batch = "same",
    dtype: Any = "auto",
    **options: Any,
) -> Any:
    """Collective. Loads a model as `parallelize` would leave it, reading only this PE's share.

    A quantized checkpoint's experts and dense layers keep their format, whatever `quantize` and `layers` say.

    Args:
        name_or_folder: A model on the Hugging Face Hub, or a folder, with safetensors weights.
        world: The PEs.
        quantize: As in `parallelize`.
        quantize_activations: As in `parallelize`.
        arithmetic: As in `parallelize`.
        layers: As in `parallelize`.
        placement: As in `parallelize`.
        batch: As in `parallelize`.
        dtype: The model's type. By default the checkpoint's.
        options: `revision`, `token`, `cache_dir` and the like, `attn_implementation`, `generation_config`, and
            `config` or fields of the configuration. The checkpoint's own settings outrank a `quantization_config`.
    """
    wishes = Options(world, quantize, quantize_activations, arithmetic, layers, placement, batch)
    source = os.fspath(name_or_folder)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    checkpoint = Checkpoint(source, hub)
    if checkpoint.settings("adapter_config.json") is not None:
        raise bad_argument(f"{source} holds an adapter; {MERGE_IT_FIRST}")
    generation_config, quantization_config, torch_dtype = (
        options.pop(name, None) for name in ("generation_config", "quantization_config", "torch_dtype")
    )
    keeps_attention = options.get("attn_implementation") is not None
    config = read_configuration(source, hub, options)
    settings = take_quantization(config, checkpoint, quantization_config)
    outline = build_outline(config, source)
    find_experts(outline)
    scheme = read_scheme(settings, outline._keys_to_ignore_on_load_unexpected or ()) if settings else None

    names = checkpoint.open(getattr(config, "transformers_weights", None))
    sources = Sources(checkpoint, names, scheme, outline)
    unread = Unread(_unread_experts(outline, sources), _unread_dense(outline, sources, layers), sources.samples, scheme)
    dtype = _resolve(torch_dtype if dtype in (None, "auto") else dtype, config, checkpoint, names)
    with _quiet_unless(world.pe == 0):
        model = _load_the_rest(outline, config, dtype, sources, unread)
        model.name_or_path = model.config.name_or_path = source
        if model.can_generate() and generation_config is not None:
            model.generation_config = generation_config
        elif model.can_generate() and checkpoint.settings(GENERATION_CONFIG_NAME) is not None:
            model.generation_config = transformers.GenerationConfig.from_pretrained(source, **hub)
        conversion = Conversion(model, wishes, unread, keeps_attention=keeps_attention)
        with logging.tqdm(total=len(conversion), desc="Loading experts") as progress:
            conversion.run(progress.update)
    return model


def _unread_experts(outline: Any, sources: Sources) -> dict[str, Projection]:
    found = {
        f"{experts.name}.{weight}": sources.experts(experts, weight)
        for experts in find_experts(outline)
        for weight in experts.weights
    }
    found |= {tied: found[source] for tied, source in _ties(outline).items() if source in found and not found[tied]}
    return {name: projection for name, projection in found.items() if projection is not None}


def _unread_dense(outline: Any, sources: Sources, layers: Layers) -> dict[str, list[Matrix]]:
    """A tied weight is read whole: its twin, usually the embeddings, needs it."""
    unread, ties = {}, _ties(outline)
    for name, module in packable_layers(outline, find_experts(outline)).items():
        entries = sources.dense(target := f"{name}.weight")
        if not entries or target in ties or target in ties.values():
            continue
        if layers == "all" or any(entry.is_quantized for entry in entries):
            shape = module.out_features // len(entries), module.in_features
            unread[target] = [entry.matrix().check(shape) for entry in entries]
    return unread


def _ties(outline: Any) -> dict[str, str]:
    return outline.get_expanded_tied_weights_keys(all_submodels=True) or {}


def _resolve(dtype: Any, config: Any, checkpoint: Checkpoint, names: list[str]) -> torch.dtype:
    if dtype not in (None, "auto"):
        if (kind := getattr(torch, dtype if isinstance(dtype, str) else dtype_name(dtype), None)) not in FLOATS:
            reject("dtype", dtype, "'auto', float32, float16 or bfloat16")
        return kind
    stored = (checkpoint.find(name).dtype for name in names if name.endswith("weight"))
    return config.dtype or next((kind for kind in stored if kind in FLOATS), torch.float32)


@on_this_pe_alone()
def _load_the_rest(outline: Any, config: Any, dtype: torch.dtype, sources: Sources, unread: Unread) -> Any:
    weights, zero = outline.state_dict(), torch.zeros((), dtype=dtype)
    given = {target: zero.expand(weights[target].shape) for target in (*unread.experts, *unread.dense)}
    for experts in find_experts(outline):
        given |= sources.biases(experts)
    state: dict[str, Any] = sources.unused | given  # Transformers reports the unused ones, and reads none.
    for target in (target for target in sources.entries if target not in given):
        sources.check_pieces(target)
        state |= {entry.name: entry for entry in sources.entries[target]}
    model, report = type(outline).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True, ignore_mismatched_sizes=True
    )
    for target, found, expected in sorted(report["mismatched_keys"]):
        name = entries[0].name if len(entries := sources.entries.get(target, [])) == 1 else target
        raise bad_argument(f"{name} has shape {list(found)}, and the model's is {list(expected)}")
    if missing := sorted(report["missing_keys"]):  # Each PE would make up its own.
        raise bad_argument(f"the checkpoint lacks {missing[0]}" + f" and {len(missing) - 1} more" * (len(missing) > 1))
    return model


@contextlib.contextmanager
def _quiet_unless(speaks: bool) -> Iterator[None]:
    silence = not speaks and logging.is_progress_bar_enabled()
    if silence:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        if silence:
            logging.enable_progress_bar()
