"""Loads a model with only this PE's share of the weights that symfuse packs.

Transformers loads all the others. One number stands in for each weight that it is not to read.
"""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.utils import logging

from symfuse._arrays import dtype_name, reject
from symfuse._calls import collective, on_this_pe_alone
from symfuse._errors import bad_argument
from symfuse._placement import Placement
from symfuse._team import Team
from symfuse._weight import Quantization
from symfuse.transformers._checkpoint import Checkpoint
from symfuse.transformers._conversion import Conversion, Unread
from symfuse.transformers._dense import packable_layers
from symfuse.transformers._experts import FLOATS, MERGE_IT_FIRST, Projection, find_experts, quantization_of
from symfuse.transformers._matrices import Matrix
from symfuse.transformers._options import Batch, Layers, Options
from symfuse.transformers._schemes import Scheme, read_scheme
from symfuse.transformers._sources import Sources

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# Whatever these say, loading is sparing with memory, reads safetensors, and runs no code from the checkpoint.
_MOOT_OPTIONS = ("low_cpu_mem_usage", "trust_remote_code", "use_safetensors", "weights_only")
# Checkpoints that bring code of their own for a model that Transformers has under another name.
_ALIASES = {"kimi_k2": "deepseek_v3"}


@collective("from_pretrained")
def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    world: Team,
    *,
    quantize: Quantization | None = None,
    quantize_activations: bool = False,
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
        layers: As in `parallelize`.
        placement: As in `parallelize`.
        batch: As in `parallelize`.
        dtype: The model's type. By default the checkpoint's.
        options: `revision`, `token`, `cache_dir` and the like, `attn_implementation`, `generation_config`, and
            `config` or fields of the configuration.
    """
    wishes = Options(world, quantize, quantize_activations, layers, placement, batch)
    source = os.fspath(name_or_folder)
    hub = {name: options.pop(name) for name in _HUB_OPTIONS if name in options}
    checkpoint = Checkpoint(source, hub)
    if checkpoint.settings("adapter_config.json") is not None:
        raise bad_argument(f"{source} holds an adapter; {MERGE_IT_FIRST}")
    generation_config = options.pop("generation_config", None)
    config = _configuration(source, hub, options)
    scheme = _take_scheme(config, checkpoint)
    with torch.device("meta"):
        outline = _model_class(config)(copy.deepcopy(config))
    find_experts(outline)

    names = checkpoint.open(getattr(config, "transformers_weights", None))
    sources = Sources(checkpoint, names, scheme, outline)
    unread = Unread(_unread_experts(outline, sources), _unread_dense(outline, sources, layers), sources.samples)
    with _quiet_unless(world.pe == 0):
        model = _load_the_rest(outline, config, _resolve(dtype, config, checkpoint, names), sources, unread)
        model.name_or_path = model.config.name_or_path = source
        if model.can_generate():
            with contextlib.suppress(OSError):  # Without a file of its own it keeps the one from the configuration.
                model.generation_config = generation_config or transformers.GenerationConfig.from_pretrained(
                    source, **hub
                )
        conversion = Conversion(model, wishes, unread)
        with logging.tqdm(total=len(conversion), desc="Loading experts") as progress:
            conversion.run(progress.update)
    return model


def _configuration(source: str, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    options = {name: value for name, value in options.items() if name not in _MOOT_OPTIONS}
    device_map = options.pop("device_map", None)
    devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    if not {*map(str, devices)} <= ({"cpu"} if torch.cuda.is_available() else {"cpu", "auto"}):
        reject("device_map", device_map, "'cpu'; for a GPU, load the model with Transformers and parallelize it")
    if (given := options.pop("config", None)) is not None:
        if not isinstance(given, transformers.PreTrainedConfig) or options:
            reject("config", given, "a configuration of Transformers, with no other option that changes it")
        return copy.deepcopy(given)
    fields, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub)
    if (kind := fields.get("model_type")) in _ALIASES and kind not in transformers.CONFIG_MAPPING:
        native = transformers.CONFIG_MAPPING[_ALIASES[kind]]
        config, unknown = native.from_dict(
            fields | {"model_type": native.model_type}, return_unused_kwargs=True, **options
        )
    elif kind is not None and kind not in transformers.CONFIG_MAPPING:
        raise bad_argument(
            f"Transformers {transformers.__version__} has no {kind!r} model, and symfuse runs no code from {source}"
        )
    else:
        config, unknown = transformers.AutoConfig.from_pretrained(
            source, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
        )
    if unknown := set(unknown) & set(options):
        raise bad_argument(f"{unknown.pop()} is neither an option of from_pretrained nor in the configuration")
    return config


def _take_scheme(config: Any, checkpoint: Checkpoint) -> Scheme | None:
    """Takes the settings out of `config`, or Transformers would ask for the package that wrote the checkpoint."""
    settings = quantization_of(config) or (checkpoint.settings("hf_quant_config.json") or {}).get("quantization")
    for part in (config, getattr(config, "text_config", config)):
        if hasattr(part, "quantization_config"):
            del part.quantization_config
    return read_scheme(settings) if settings else None


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise bad_argument(f"Transformers has no class for the architectures {config.architectures}")
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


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
    if dtype is not None and dtype != "auto":
        return getattr(torch, dtype_name(dtype))
    stored = (checkpoint.find(name).dtype for name in names if name.endswith("weight"))
    return config.dtype or next((kind for kind in stored if kind in FLOATS), torch.float32)


@on_this_pe_alone()
def _load_the_rest(outline: Any, config: Any, dtype: torch.dtype, sources: Sources, unread: Unread) -> Any:
    weights, stand_ins = outline.state_dict(), {*unread.experts, *unread.dense}
    state: dict[str, Any] = {
        entry.name: entry for target, entries in sources.entries.items() if target not in stand_ins for entry in entries
    }
    zero = torch.zeros((), dtype=dtype)
    state |= {target: zero.expand(weights[target].shape) for target in stand_ins}
    model, report = type(outline).from_pretrained(
        None, config=config, state_dict=state, dtype=dtype, output_loading_info=True
    )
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
