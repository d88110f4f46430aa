"""Reads a checkpoint's configuration, applies the caller's options to it, and builds the model's outline."""

import contextlib
import copy
import os
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from symfuse._arrays import reject
from symfuse._errors import Error, bad_argument
from symfuse.transformers._checkpoint import Checkpoint
from symfuse.transformers._experts import quantization_of, settings_of
from symfuse.transformers._schemes import method_of

# Whatever these say, loading is sparing with memory, reads safetensors, and runs no code from the checkpoint.
_MOOT_OPTIONS = ("low_cpu_mem_usage", "offload_folder", "trust_remote_code", "use_safetensors", "weights_only")
# Checkpoints that bring code of their own for a model that Transformers has under another name.
_ALIASES = {"kimi_k2": "deepseek_v3"}


def read_configuration(source: str, hub: dict[str, Any], options: dict[str, Any]) -> Any:
    options = {name: value for name, value in options.items() if name not in _MOOT_OPTIONS}
    device_map = options.pop("device_map", None)
    devices = device_map.values() if isinstance(device_map, dict) else [device_map or "cpu"]
    if not {*map(str, devices)} <= ({"cpu"} if torch.cuda.is_available() else {"cpu", "auto"}):
        reject("device_map", device_map, "'cpu'; for a GPU, load the model with Transformers and parallelize it")
    given = options.pop("config", None)
    if given is None or isinstance(given, str | os.PathLike):
        config, unknown = _from_file(os.fspath(given or source), hub, options)
    elif isinstance(given, transformers.PreTrainedConfig):
        config, unknown = copy.deepcopy(given), set(options) - {"attn_implementation"}
        if (attention := options.get("attn_implementation")) is not None:
            config._attn_implementation = attention
    else:
        reject("config", given, "a configuration of Transformers, or where one is")
    for name in (name for name in options if name in unknown and options[name] is not None):
        if hasattr(config, name):
            raise bad_argument(f"{name} cannot be given beside config; set it there")
        raise bad_argument(f"{name} is neither an option of from_pretrained nor in the configuration")
    return config


def _from_file(source: str, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Any]:
    """The configuration, and the options that it has no field for."""
    with _blaming(f"config.json of {source}"):
        fields, _ = transformers.PreTrainedConfig.get_config_dict(source, **hub)
        if (kind := fields.get("model_type")) in _ALIASES and kind not in transformers.CONFIG_MAPPING:
            native = transformers.CONFIG_MAPPING[_ALIASES[kind]]
            fields["model_type"] = native.model_type
            config, unknown = native.from_dict(fields, return_unused_kwargs=True, **options)
        elif kind is not None and kind not in transformers.CONFIG_MAPPING:
            raise bad_argument(
                f"Transformers {transformers.__version__} has no {kind!r} model, and symfuse runs no code from {source}"
            )
        else:
            config, unknown = transformers.AutoConfig.from_pretrained(
                source, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
            )
    return config, unknown


@contextlib.contextmanager
def _blaming(what: str) -> Iterator[None]:
    """Transformers meets a malformed field wherever it first uses it. Its errors about files name them already."""
    try:
        yield
    except (Error, OSError, ImportError):
        raise
    except Exception as error:
        raise bad_argument(f"Transformers cannot use {what}: {type(error).__name__}: {error}") from error


def take_quantization(config: Any, checkpoint: Checkpoint, asked: Any) -> Any:
    """Takes the settings out of `config`, or Transformers would ask for the package that wrote the checkpoint.

    As in Transformers, they stand whatever the caller has `asked` for, if that is the same method.
    """
    settings = quantization_of(config) or _modelopt_file(checkpoint)
    for part in (config, getattr(config, "text_config", config)):
        if hasattr(part, "quantization_config"):
            del part.quantization_config
    if asked is not None:
        method = method_of(settings_of(asked))
        if not settings:
            raise bad_argument(f"quantization_config asks for {method}, and the checkpoint has floats; use quantize")
        if method != method_of(settings):
            raise bad_argument(f"quantization_config is for {method}, and the checkpoint is in {method_of(settings)}")
    return settings


def _modelopt_file(checkpoint: Checkpoint) -> Any:
    fields = checkpoint.settings("hf_quant_config.json") or {}
    return fields.get("quantization", fields)


def build_outline(config: Any, source: str) -> Any:
    """The model on the meta device."""
    with _blaming(f"the configuration of {source}"), torch.device("meta"):
        return _model_class(config)(copy.deepcopy(config))


def _model_class(config: Any) -> Any:
    """A checkpoint with code of its own may name a class that Transformers spells otherwise."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    mappings = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING]
    is_multimodal = any(name.endswith("ForConditionalGeneration") for name in config.architectures or ())
    for mapping in reversed(mappings) if is_multimodal else mappings:
        if type(config) in mapping:
            return mapping[type(config)]
    raise bad_argument(f"Transformers has no class for the architectures {config.architectures}")
