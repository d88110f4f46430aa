"""Says where in a checkpoint each of a model's weights is, by Transformers' own rules for renaming and converting."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse.transformers._checkpoint import Checkpoint
from symfuse.transformers._experts import Experts, Projection, Stack
from symfuse.transformers._matrices import Floats, Matrix, Rows, quantized
from symfuse.transformers._private import (
    WeightConverter,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)
from symfuse.transformers._schemes import Scheme

# How the name of a quantized matrix's tensor ends, what stands there in the name of its floats, and its role.
_ENDINGS = [
    (".qweight", ".weight", "codes"),
    (".scales", ".weight", "scales"),
    (".qzeros", ".weight", "zero_points"),
    (".g_idx", ".weight", "group_index"),
    (".scale", ".weight", "scales"),
    (".qscale_weight", ".weight", "scales"),
    ("_packed", "", "codes"),
    ("_blocks", "", "codes"),
    ("_global_scale", "", "divisor"),
    ("_weight_scale_2", "", "factor"),
    ("_weight_scale", "", "scales"),
    ("_scale_2", "", "factor"),
    ("_scale_inv", "", "scales"),
    ("_scales", "", "scales"),
    ("_scale", "", "scales"),
    ("_zero_point", "", "zero_points"),
    ("_g_idx", "", "group_index"),
    ("_shape", "", "shape"),
]
_ONE_EXPERT = re.compile(r"\.(\d+)\.(\w+)\.weight$")
_SPELLINGS = {"gate": ("w1", "gate_proj", "fc1"), "up": ("w3", "up_proj", "fc3"), "down": ("w2", "down_proj", "fc2")}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


@dataclass(frozen=True)
class Entry:
    """A tensor of the checkpoint, or the several of a quantized matrix. No file is opened until it is used."""

    name: str
    tensors: dict[str, str]
    """By role."""
    checkpoint: Checkpoint
    scheme: Scheme | None
    converter: Any = None
    place: int = 0
    """Among the converter's sources."""

    @property
    def steps(self) -> list[str]:
        return [type(operation).__name__ for operation in getattr(self.converter, "operations", ())]

    @property
    def is_quantized(self) -> bool:
        return self.tensors != {"codes": self.name}

    def matrix(self) -> Matrix:
        parts = {role: self.checkpoint.find(name) for role, name in self.tensors.items()}
        if self.scheme is not None and self.is_quantized:
            return quantized(self.name, self.scheme, parts)
        if not (values := parts["codes"]).dtype.is_floating_point or values.dtype.itemsize == 1:
            raise bad_argument(f"{self.name} is {values.dtype}, and the checkpoint has no scales for it")
        return Floats(self.name, values)

    def __getitem__(self, index: Any) -> Tensor:
        """Transformers loads whatever it can index, one tensor at a time. It gets floats."""
        if not self.is_quantized:
            stored = self.checkpoint.find(self.name)
            is_codes = stored.dtype == torch.float8_e4m3fn or (self.scheme and stored.dtype == torch.int8)
            if is_codes and not any("Dequantize" in step for step in self.steps):
                self.matrix()  # Raises, where a cast would leave out the scales.
            return stored.read()[index]
        whole = self.matrix()
        matrices = [whole.expert(index) for index in range(whole.shape[0])] if len(whole.shape) == 3 else [whole]
        values = [matrix.read(range(matrix.shape[0]), torch.float32).dequantize() for matrix in matrices]
        return torch.stack(values).view(whole.shape)[index]


class Sources:
    """The checkpoint's entries by the parameter that each belongs to. Those of no parameter are left out."""

    def __init__(self, checkpoint: Checkpoint, names: Collection[str], scheme: Scheme | None, outline: Any) -> None:
        self._checkpoint, self._weights = checkpoint, outline.state_dict()
        self._prefix = outline.base_model_prefix
        mapping = get_model_conversion_mapping(outline)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        converter_of = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}

        self.entries: dict[str, list[Entry]] = defaultdict(list)
        for name, tensors in self._matrices(names, scheme).items():
            target, pattern = self._target(name)
            if target is None and (match := _ONE_EXPERT.search(name)):
                target = self._stack_for(name[: match.start()], _ROLES.get(match[2]))
            if target is None:
                continue
            converter = converter_of.get(pattern)
            place = converter.source_patterns.index(pattern) if converter else 0
            self.entries[target].append(Entry(name, tensors, checkpoint, scheme, converter, place))

    def dense(self, target: str) -> list[Entry] | None:
        """The entries whose rows make up a linear layer's weight, or None if only Transformers can convert them."""
        entries = sorted(self.entries.get(target, ()), key=lambda entry: entry.place)
        if len(entries) == 1 and not entries[0].steps:
            return entries
        if entries and entries[0].steps == ["Concatenate"] and entries[0].converter.operations[0].dim == 0:
            return entries
        return None

    def experts(self, experts: Experts, weight: str) -> Projection | None:
        """One of an experts module's weights, or None if only Transformers can convert it."""
        target = f"{experts.name}.{weight}"
        if not (entries := self.entries.get(target)):
            return self._second_target(experts, weight)
        steps = [step for step in entries[0].steps if not step.endswith("DequantizeExperts") or len(entries) > 1]
        if all(_ONE_EXPERT.search(entry.name) for entry in entries):
            return _OneByOne(experts, weight, entries, 0) if set(steps) <= _ONE_BY_ONE_STEPS else None
        if steps == ["Concatenate"] and len(entries) == 2:
            return _TwoStacks(experts, {("gate", "up")[entry.place]: entry for entry in entries})
        if len(entries) == 1 and steps in ([], ["Transpose"], ["Interleave"]):
            return _stack(experts, weight, entries[0], steps)
        return None

    def samples(self, targets: Collection[str]) -> dict[str, str]:
        entries = (entry for target in targets for entry in self.entries.get(target, ()))
        return self._checkpoint.samples({name for entry in entries for name in entry.tensors.values()})

    def _second_target(self, experts: Experts, weight: str) -> Projection | None:
        """ERNIE 4.5 VL numbers its text and its vision experts in one run."""
        for target, entries in self.entries.items():
            if entries[0].steps == ["ErnieFuseAndSplitTextVisionExperts"]:
                first, second = entries[0].converter.target_patterns
                if target.replace(first, second) == f"{experts.name}.{weight}":
                    return _OneByOne(experts, weight, entries, len(self._weights[target]))
        return None

    def _matrices(self, names: Collection[str], scheme: Scheme | None) -> dict[str, dict[str, str]]:
        """Gathers the tensors of each quantized matrix under the name that its floats would have."""
        matrices = {name: {"codes": name} for name in names}
        endings = [(name, ending) for ending in _ENDINGS if scheme for name in names if name.endswith(ending[0])]
        for name, (ending, stem, role) in sorted(endings, key=lambda found: found[1][2] != "codes"):
            owner = name.removesuffix(ending) + stem
            if name in matrices and (role == "codes" or owner in matrices) and not self._is_parameter(name):
                del matrices[name]
                matrices.setdefault(owner, {})[role] = name
        return matrices

    def _is_parameter(self, name: str) -> bool:
        target, pattern = self._target(name)
        return target is not None and pattern is None

    def _target(self, name: str) -> tuple[str | None, str | None]:
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._weights)
        if target in self._weights:
            return target, pattern
        return name if name in self._weights else None, None

    def _stack_for(self, module: str, role: str | None) -> str | None:
        """Quantizers write experts one by one, even for the families that Transformers knows only stacked."""
        stacks = {"gate": ["gate_up_proj"], "up": ["gate_up_proj", "up_proj"], "down": ["down_proj"]}.get(
            role or "", []
        )
        return next(filter(None, (self._target(f"{module}.{stack}")[0] for stack in stacks)), None)


_ONE_BY_ONE_STEPS = {"MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts"}


class _OneByOne:
    def __init__(self, experts: Experts, weight: str, entries: list[Entry], first: int) -> None:
        self._experts, self._target = experts, f"{experts.name}.{weight}"
        found = ((_ONE_EXPERT.findall(entry.name)[0], entry) for entry in entries)
        self._entries = {(int(number) - first, _ROLES.get(spelling)): entry for (number, spelling), entry in found}

    def __call__(self, expert: int, role: str) -> Rows:
        if (entry := self._entries.get((expert, role))) is None:
            spellings = " or ".join(_SPELLINGS[role][:2])
            raise bad_argument(f"the checkpoint lacks {spellings} of expert {expert} for {self._target}")
        return Rows.of(entry.matrix().check(self._experts.shape(role)))


@dataclass(frozen=True)
class _TwoStacks:
    experts: Experts
    entries: dict[str, Entry]

    def __call__(self, expert: int, role: str) -> Rows:
        stack = self.entries[role].matrix().check((self.experts.count, *self.experts.shape(role)))
        return Rows.of(stack.expert(expert))


def _stack(experts: Experts, weight: str, entry: Entry, steps: list[str]) -> Projection | None:
    operation: Any = entry.converter.operations[-1] if steps else None
    if steps == ["Transpose"] and {operation.dim0, operation.dim1} != {1, 2}:
        return None
    if steps == ["Interleave"] and (operation.dim != 1 or operation.inverse or experts.is_transposed):
        return None

    def projection(expert: int, role: str) -> Rows:
        stack, shape = entry.matrix(), experts.stack_shape(weight)
        if steps == ["Transpose"]:
            transposed = experts.is_transposed == (operation.check_dims and stack.shape == shape)
        else:  # gpt-oss's blocks have the outputs first, unlike its floats.
            transposed = experts.is_transposed and not entry.tensors["codes"].endswith("_blocks")
        stack = (stack.mT if transposed else stack).check(shape)
        return Stack(stack, experts.is_gated, experts.is_interleaved or steps == ["Interleave"])(expert, role)

    return projection
