"""Reads a checkpoint's quantization settings so that none is passed over.

A key that nobody has asked for may change what the tensors mean, so it is refused. The keys that are known not to are
listed here, by the writers that save them.
"""

import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

from symfuse._errors import bad_argument

# Which modules were quantized. Each matrix's own tensors show that.
_MODULES = """
    block_name_to_quantize exclude_modules extra_config ignore ignored_layers lm_head module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list to_quant_block_names
"""
# How activations and the KV cache were to be rounded. symfuse keeps them in floats.
_ACTIVATIONS = """
    act_bits act_data_type act_dynamic act_group_size act_per_tensor act_sym activation activation_scheme
    attention_input_activations input_activations kv_cache_deployment_supported kv_cache_quant_algo
    kv_cache_quantized_layers kv_cache_schema_version kv_cache_scheme output_activations static_attention_dtype
    static_attention_granularity static_kv_dtype static_kv_granularity
"""
# How the codes were chosen: by Transformers, AutoGPTQ and GPTQModel, by auto-round, and by llm-compressor.
_CALIBRATION = """
    act_group_aware batch_size cache_block_outputs damp_auto_increment damp_percent dataset fallback foem gptaq hessian
    model_seqlen mse pad_token_id smooth smoother static_groups tokenizer true_sequential

    amp enable_alg_ext enable_full_range enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input
    gradient_accumulate_steps iters low_cpu_mem_usage low_gpu_mem_usage lr minmax_lr n_blocks n_samples nblocks nsamples
    seqlen train_bs use_quant_input

    dynamic global_compression_ratio observer observer_kwargs
"""
# Which kernels another program should use.
_KERNELS = """
    backend dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len max_input_length modules_to_fuse
    run_compressed use_cuda_fp16 use_exllama use_optimized_inference
"""
# Who wrote the checkpoint, and the types that its tensors show anyway.
_DESCRIPTION = """
    autoround_version meta model_file_base_name model_name_or_path producer provider quant_library version
    data_type scale_dtype zp_dtype
"""
_HARMLESS = frozenset((_MODULES + _ACTIVATIONS + _CALIBRATION + _KERNELS + _DESCRIPTION).split())

_KINDS = {bool: "true or false", int: "an integer", str: "a string", list: "a list", dict: "an object"}


class Settings:
    """An object of the configuration. As a context, it refuses at the end whatever has not been read."""

    def __init__(self, fields: Any, method: str, path: str = "") -> None:
        self.method, self._path = method, path
        self._fields = {key: getattr(value, "value", value) for key, value in fields.items()}  # Enums give strings.
        self._read: set[str] = set()

    def __enter__(self) -> "Settings":
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        for key, value in self._fields.items() if kind is None else ():
            is_off = value is False or value in (None, "", [], {})
            if not (is_off or key in self._read or key in _HARMLESS):
                self.refuse(key, "no such setting, which may change what the weights mean")

    def __contains__(self, key: str) -> bool:
        return self._fields.get(key) is not None

    def refuse(self, key: str, expected: str) -> NoReturn:
        setting = f"{self._path}{key} {reprlib.repr(self._fields.get(key))}"
        raise bad_argument(f"the checkpoint is quantized by {self.method} with {setting}, and symfuse reads {expected}")

    def skip(self, *keys: str) -> None:
        self._read.update(keys)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        self.skip(key)
        if key not in self:
            return default
        if not isinstance(value := self._fields[key], list | tuple if kind is list else kind):
            self.refuse(key, _KINDS[kind])
        return value

    def choice(self, key: str, *known: Any, default: Any = None) -> Any:
        """One of `known`, in lower case, or `default` if the key is absent."""
        if (value := self.get(key, object)) is None:
            return default
        if (value := value.lower() if isinstance(value, str) else value) not in known:
            self.refuse(key, " or ".join(map(repr, known)))
        return value

    def child(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), self.method, f"{self._path}{key}.")

    def children(self, key: str, inherit: bool = False) -> Iterator[tuple[str, "Settings"]]:
        """The objects in the object `key`. With `inherit`, each has this one's fields where it lacks its own."""
        parent = self.child(key)
        inherited: Mapping[str, Any] = self._fields if inherit else {}
        for name in parent._fields:
            yield name, Settings({**inherited, **parent.get(name, dict, {})}, self.method, f"{parent._path}{name}.")
