"""What a checkpoint's configuration says of its quantization: the layouts that its matrices may have.

A matrix's own tensors show which of them it has. The configuration adds what shapes cannot, such as the size of a group
that may be partial, and a matrix that fits no layout is refused.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from symfuse._arrays import reject
from symfuse._errors import bad_argument
from symfuse.transformers._settings import Settings

Block = tuple[int, int]
"""The outputs and the inputs that share a scale. 0 stands for all."""

TENSOR, CHANNEL = (0, 0), (1, 0)


@dataclass(frozen=True)
class Layout:
    codes: str
    """One of "fp8", "mxfp8", "mxfp4", "nvfp4", "int4" and "int8"."""
    block: Block
    symmetric: bool = True
    act_order: bool = False
    """Whether a tensor says which group each input is in."""
    modules: tuple[re.Pattern[str], ...] = field(default=(), repr=False)
    """Those that the configuration gives this layout by name. Without any, it is for all the others."""

    def __str__(self) -> str:
        outputs, inputs = self.block
        groups = f"in groups of {inputs}" if outputs == 1 else f"in blocks of {outputs} x {inputs}"
        return f"{self.codes} " + {TENSOR: "by tensor", CHANNEL: "by channel"}.get(self.block, groups)


FP8_TENSOR, FP8_CHANNEL = Layout("fp8", TENSOR), Layout("fp8", CHANNEL)
MXFP8, MXFP4, NVFP4 = Layout("mxfp8", (1, 32)), Layout("mxfp4", (1, 32)), Layout("nvfp4", (1, 16))


@dataclass(frozen=True)
class Scheme:
    method: str
    layouts: tuple[Layout, ...]
    zeros_are_one_less: bool = False
    """GPTQ's first version."""
    scales_divide: bool = False
    """GPTQModel's FP8."""


# Says whether a module's name, or a pattern for such names, lies in a part of the checkpoint that is never loaded.
IsUnused = Callable[[str], bool]


def method_of(fields: Any) -> str:
    """The name under which `_READERS` would have these settings."""
    if not isinstance(fields, dict):
        reject("quantization_config", fields, "an object")
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)
    name = str(getattr(method, "value", method)).lower()
    return "modelopt" if name in ("modelopt_fp4", "modelopt_fp8", "modelopt_mixed", "modelopt_mxfp8") else name


def read_scheme(fields: Any, unused: Collection[str]) -> Scheme:
    """Raises unless every matrix of such a checkpoint can be read. `unused` are patterns of tensors that none reads."""
    if (reader := _READERS.get(method := method_of(fields))) is None:
        raise bad_argument(f"the checkpoint is quantized by {method!r}, and symfuse reads {', '.join(_READERS)}")
    never_loaded = re.compile("|".join((r"(?<![a-z])mtp(?![a-z])", *unused)))

    def is_unused(module: str) -> bool:
        """A pattern with an alternative or a negation may stand for other modules than those that it names."""
        return never_loaded.search(module) is not None and not {"|", "!"} & set(module)

    with Settings(fields, method) as settings:
        settings.skip("quant_method", "method")
        scheme = reader(settings, is_unused)
    return replace(scheme, layouts=tuple(dict.fromkeys(scheme.layouts)))


def _block(settings: Settings, key: str, default: Block | None = None) -> Block:
    value = settings.get(key, object, default)
    if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):  # Early releases of compressed-tensors.
        value = [int(size) for size in value.split("x")]
    match value:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0 and inputs % 16 == 0:
            return outputs, inputs
    settings.refuse(key, "blocks of some outputs and a multiple of 16 inputs")


def _group(settings: Settings, default: int) -> Block:
    if (size := settings.get("group_size", int, default)) == -1:
        return CHANNEL
    if size <= 0 or size % 16:
        settings.refuse("group_size", "groups of a multiple of 16 inputs")
    return 1, size


def _patterns(settings: Settings, key: str, patterns: Sequence[str]) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(map(re.compile, patterns))
    except re.error as error:
        settings.refuse(key, f"regular expressions, and {error.pattern!r} is none")


def _layers(settings: Settings, is_unused: IsUnused) -> Iterator[tuple[Settings, tuple[re.Pattern[str], ...]]]:
    """The settings, and those that GPTQModel's `dynamic` gives some modules in their place. "-:" marks floats."""
    yield settings, ()
    for pattern, layer in settings.children("dynamic", inherit=True):
        if not pattern.startswith("-:") and not is_unused(pattern):
            with layer:
                layer.skip("quant_method", "method")
                yield layer, _patterns(settings, "dynamic", [pattern.removeprefix("+:")])


def _only(settings: Settings, values: set[Any], what: str) -> Any:
    if len(values) > 1:
        settings.refuse("dynamic", f"one {what} for all modules")
    return values.pop()


def _fp8(settings: Settings, is_unused: IsUnused) -> Scheme:
    # Tables have one scale, whatever the blocks are. DeepSeek-V4's experts are MXFP4, or NVFP4 from ModelOpt.
    layouts, semantics = [FP8_TENSOR, MXFP8, MXFP4], set()
    for layer, _ in _layers(settings, is_unused):
        for key in ("fmt", "format", "checkpoint_format"):
            layer.choice(key, "e4m3", "float8_e4m3fn", "float8_e4m3", "fp8")
        layer.choice("scale_fmt", "float", "ue8m0")
        layer.choice("expert_dtype", "fp8", "fp4")
        layer.choice("bits", 8)
        layer.choice("weight_scale_method", "tensor", "row", "block")
        layer.skip("group_size", "sym", "pack_dtype", "weight_per_tensor")  # The scales' shape says what these do.
        semantics.add(layer.choice("weight_scale_semantics", "inverse"))
        layouts.append(Layout("fp8", _block(layer, "weight_block_size", (128, 128))))
        if "weight_block_size" not in layer or "weight_scale_method" in layer:
            layouts.append(FP8_CHANNEL)
    if "quant_algo" in settings:
        layouts += _modelopt(settings, is_unused).layouts
    return Scheme(settings.method, tuple(layouts), scales_divide=_only(settings, semantics, "semantics") == "inverse")


def _compressed_tensors(settings: Settings, is_unused: IsUnused) -> Scheme:
    settings.child("sparsity_config").choice("format", "dense")
    if "quantization_config" in settings:  # Transformers also reads them nested.
        with settings.child("quantization_config") as inner:
            inner.skip("quant_method")
            return _compressed_tensors(inner, is_unused)
    settings.child("moe_sparsity_config").choice("method", "prune")
    _check_transforms(settings)
    settings.skip("format", "quantization_status")
    layouts = []
    for _, group in settings.children("config_groups"):
        targets = [str(target) for target in group.get("targets", list, [])]
        if "weights" not in group or (targets and all(map(is_unused, targets))):
            continue
        # Early releases of llm-compressor wrote "frozen" for weights that they had compressed.
        settings.choice("quantization_status", "compressed", "frozen")
        (group if "format" in group else settings).choice("format", *_COMPRESSED_FORMATS)
        # A target is a pattern, a module's name, or a class such as "Linear", which stands for all other modules.
        named = [each[3:] if each.startswith("re:") else f"{re.escape(each)}$" for each in targets]
        modules = () if "Linear" in targets else _patterns(group, "targets", named)
        with group, group.child("weights") as weights:
            layouts.append(replace(_compressed_layout(weights), modules=modules))
    return Scheme(settings.method, tuple(layouts))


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


def _check_transforms(settings: Settings) -> None:
    """A transform of a weight is in the weight already. One of activations would have to run in every call."""
    with settings.child("transform_config") as transforms:
        for _, transform in transforms.children("config_groups"):
            transform.choice("requires_grad", False)
            for place in transform.get("apply", list) or [None]:
                if not isinstance(place, dict) or place.get("location") not in ("weight_input", "weight_output"):
                    transform.refuse("apply", "only transforms at weight_input and weight_output")


def _compressed_layout(weights: Settings) -> Layout:
    bits, kind = weights.choice("num_bits", 4, 8, default=8), weights.choice("type", "int", "float", default="int")
    implied = "group" if "group_size" in weights else "tensor"
    strategy = weights.choice("strategy", "tensor", "channel", "group", "tensor_group", "block", default=implied)
    weights.skip("group_size")
    if strategy == "block":
        block = _block(weights, "block_structure")
    else:
        block = {"tensor": TENSOR, "channel": CHANNEL}.get(strategy) or _group(weights, 0)
    order = weights.choice("actorder", False, "weight", "static", True, "group", "dynamic")
    if kind == "int":
        return Layout(f"int{bits}", block, weights.get("symmetric", bool, True), order in (True, "group", "dynamic"))
    weights.choice("symmetric", True)
    weights.choice("actorder", False, "weight", "static")
    if bits == 8:
        return Layout("fp8", block)
    if block not in (NVFP4.block, MXFP4.block):
        weights.refuse("group_size", "FP4 in groups of 16 or 32")
    return NVFP4 if block == NVFP4.block else MXFP4


def _modelopt(settings: Settings, is_unused: IsUnused) -> Scheme:
    """Only FP8's blocks need the settings. The other layouts are plain from their tensors."""
    layouts = [FP8_TENSOR, FP8_CHANNEL, MXFP8, NVFP4]
    # These repeat what the algorithms say.
    settings.skip("config_groups", "group_size", "moe_quant_algo", "quantized_layers", "weight_block_size")
    if settings.choice("quant_algo", "mixed_precision", *_MODELOPT_ALGORITHMS) != "mixed_precision":
        return Scheme(settings.method, (*layouts, *_modelopt_blocks(settings)))
    for module, layer in settings.children("quantized_layers"):
        if not is_unused(module):
            with layer:
                layouts += _modelopt_blocks(layer)
    return Scheme(settings.method, tuple(layouts))


_MODELOPT_BLOCKS = ("fp8_pb_wo", "fp8_block_scales")
_MODELOPT_ALGORITHMS = ("fp8", "fp8_per_channel_per_token", *_MODELOPT_BLOCKS, "mxfp8", "nvfp4", "w4a16_nvfp4")


def _modelopt_blocks(layer: Settings) -> list[Layout]:
    layer.skip("group_size", "weight_block_size")
    if layer.choice("quant_algo", *_MODELOPT_ALGORITHMS) not in _MODELOPT_BLOCKS:
        return []
    side = layer.get("group_size", int) or 128
    return [Layout("fp8", _block(layer, "weight_block_size", (side, side)))]


def _integers(layer: Settings, *widths: int) -> Layout:
    layer.choice("pack_dtype", "int32")
    return Layout(f"int{layer.choice('bits', *widths, default=4)}", _group(layer, 128))


def _gptq(settings: Settings, is_unused: IsUnused) -> Scheme:
    layouts, versions = [], set()
    for layer, modules in _layers(settings, is_unused):
        layer.choice("is_marlin_format", False)
        layer.skip("format")  # As in Transformers, checkpoint_format outranks it.
        key = "checkpoint_format" if "checkpoint_format" in layer else "format"
        versions.add(layer.choice(key, "gptq", "gptq_v2", default="gptq"))
        symmetric, act_order = layer.get("sym", bool, True), layer.get("desc_act", bool, False)
        layouts.append(replace(_integers(layer, 4, 8), symmetric=symmetric, act_order=act_order, modules=modules))
    return Scheme("gptq", tuple(layouts), zeros_are_one_less=_only(settings, versions, "format") == "gptq")


def _awq(settings: Settings, is_unused: IsUnused) -> Scheme:
    layouts = []
    for layer, modules in _layers(settings, is_unused):
        for key in ("version", "format", "checkpoint_format"):
            layer.choice(key, "gemm")
        if layer.get("backend", str, "").lower() == "llm-awq":
            layer.refuse("backend", "only the GEMM layout, which that back end does not write")
        layer.skip("sym")  # Transformers saves GPTQ's default for it, beside zero_point.
        symmetric = not layer.get("zero_point", bool, True)
        layouts.append(replace(_integers(layer, 4), symmetric=symmetric, modules=modules))
    return Scheme("awq", tuple(layouts))


_READERS: dict[str, Callable[[Settings, IsUnused], Scheme]] = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": lambda *_: Scheme("mxfp4", (MXFP4,)),
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
}
