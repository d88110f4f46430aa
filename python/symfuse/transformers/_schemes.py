"""What a checkpoint's configuration says of its quantization.

Each matrix's own tensors show its format, so the lists of modules that writers keep are not needed. The configuration
gives only what shapes cannot: the sizes of groups that may be partial, and how GPTQ stores its zero points.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from symfuse._errors import bad_argument

Settings = dict[str, Any]


@dataclass(frozen=True)
class Scheme:
    method: str
    blocks: frozenset[tuple[int, int]] = frozenset()
    """The outputs and inputs that may share a scale, beyond a row or a whole tensor."""
    zeros_are_one_less: bool = False
    """GPTQ's first version."""
    act_order: bool = False
    """Whether every matrix says which group each input is in."""
    symmetric: frozenset[bool] = frozenset({False, True})
    """What the configuration says of its integer matrices."""


def read_scheme(settings: Settings) -> Scheme:
    """Raises unless every matrix of such a checkpoint can be read."""
    method = settings.get("quant_method") or ("modelopt" if "quant_algo" in settings else None)
    if (reader := _READERS.get(str(method := getattr(method, "value", method)))) is None:
        raise bad_argument(f"the checkpoint is quantized by {method!r}, and symfuse reads {', '.join(_READERS)}")
    return reader(settings)


def _refuse(method: str, field: str, value: object, expected: str) -> NoReturn:
    raise bad_argument(f"the checkpoint is quantized by {method} with {field} {value!r}, and symfuse reads {expected}")


def _choice(method: str, field: str, value: Any, *known: Any) -> Any:
    if isinstance(value := getattr(value, "value", value), str):
        value = value.lower()
    if value not in known:
        _refuse(method, field, value, " or ".join(map(repr, known)))
    return value


def _block(method: str, field: str, outputs: Any, inputs: Any) -> tuple[int, int]:
    if not (isinstance(outputs, int) and isinstance(inputs, int) and outputs > 0 and inputs > 0 and inputs % 16 == 0):
        _refuse(method, field, inputs if outputs == 1 else [outputs, inputs], "groups of a multiple of 16 inputs")
    return outputs, inputs


def _groups(method: str, sizes: list[Any]) -> frozenset[tuple[int, int]]:
    return frozenset(_block(method, "group_size", 1, size) for size in sizes if size not in (None, -1))


def _fp8(settings: Settings) -> Scheme:
    _choice("fp8", "fmt", settings.get("fmt", "e4m3"), "e4m3")
    outputs, inputs = settings.get("weight_block_size") or (128, 128)
    return Scheme("fp8", frozenset({_block("fp8", "weight_block_size", outputs, inputs)}))


def _compressed_tensors(settings: Settings) -> Scheme:
    method = "compressed-tensors"
    blocks: set[tuple[int, int]] = set()
    symmetric: set[bool] = set()
    scattered: set[bool] = set()
    if settings.get("transform_config"):
        _refuse(method, "transform_config", "...", "weights that need no transform")
    _choice(method, "sparsity_config.format", (settings.get("sparsity_config") or {}).get("format", "dense"), "dense")
    for group in (settings.get("config_groups") or {}).values():
        if not (weights := group.get("weights")):
            continue
        # Early releases of llm-compressor wrote "frozen" for weights that they had compressed.
        _choice(method, "quantization_status", settings.get("quantization_status", "frozen"), "compressed", "frozen")
        _choice(method, "format", group.get("format") or settings.get("format"), *_COMPRESSED_FORMATS)
        _choice(method, "num_bits", weights.get("num_bits", 8), 4, 8)
        symmetric.add(bool(weights.get("symmetric", True)))
        scattered.add(weights.get("actorder") in ("group", "dynamic"))
        blocks |= _groups(method, [weights.get("group_size")])
        if structure := weights.get("block_structure"):
            blocks.add(_block(method, "block_structure", *structure))
    return Scheme(method, frozenset(blocks), act_order=scattered == {True}, symmetric=frozenset(symmetric))


_COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
)


def _modelopt(settings: Settings) -> Scheme:
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    for layer in settings.get("quantized_layers", {}).values() if is_mixed else [settings]:
        algorithm = layer.get("quant_algo")
        _choice(
            "modelopt", "quant_algo", algorithm, "fp8", "fp8_per_channel_per_token", "mxfp8", "nvfp4", "w4a16_nvfp4"
        )
    return Scheme("modelopt")


def _layers(method: str, settings: Settings, *bits: int) -> list[Settings]:
    """The settings, and those that GPTQModel's `dynamic` gives some layers in their place."""
    layers = [settings, *(settings | changes for changes in (settings.get("dynamic") or {}).values())]
    for layer in layers:
        _choice(method, "bits", layer.get("bits", 4), *bits)
        _choice(method, "pack_dtype", layer.get("pack_dtype", "int32"), "int32")
    return layers


def _gptq(settings: Settings) -> Scheme:
    layers = _layers("gptq", settings, 4, 8)
    version = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    version = "marlin" if settings.get("is_marlin_format") else version
    return Scheme(
        "gptq",
        _groups("gptq", [layer.get("group_size", 128) for layer in layers]),
        zeros_are_one_less=_choice("gptq", "checkpoint_format", version, "gptq", "gptq_v2") == "gptq",
        act_order=any(layer.get("desc_act") for layer in layers),
        symmetric=frozenset(bool(layer.get("sym", True)) for layer in layers),
    )


def _awq(settings: Settings) -> Scheme:
    _choice("awq", "version", settings.get("version") or settings.get("format") or "gemm", "gemm")
    layers = _layers("awq", settings, 4)
    groups = _groups("awq", [layer.get("group_size", 128) for layer in layers])
    return Scheme("awq", groups, symmetric=frozenset(not layer.get("zero_point", True) for layer in layers))


_READERS: dict[str, Callable[[Settings], Scheme]] = {
    "fp8": _fp8,
    "mxfp8": lambda _: Scheme("mxfp8"),
    "mxfp4": lambda _: Scheme("mxfp4"),
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
