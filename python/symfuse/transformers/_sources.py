"""Says where in a checkpoint each of a model's weights is, by Transformers' own rules for renaming and converting."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse.transformers._checkpoint import Checkpoint
from symfuse.transformers._experts import Experts, Projection, Stack, rows_of
from symfuse.transformers._matrices import Floats, Matrix, Rows
from symfuse.transformers._private import (
    WeightConverter,
    WeightRenaming,
    get_model_conversion_mapping,
    rename_source_key,
)
from symfuse.transformers._quantized import check_zero, quantized
from symfuse.transformers._schemes import Scheme
from symfuse.transformers._tensor_names import Tensors, bears_on_no_weight, gather, modules_around, possible_owners

_ONE_EXPERT = re.compile(r"\.(\d+)\.(\w+)\.(weight|bias)$")
_SPELLINGS = {"gate": ("w1", "gate_proj", "fc1"), "up": ("w3", "up_proj", "fc3"), "down": ("w2", "down_proj", "fc2")}
_STACKS = {"gate": ("gate_up_proj",), "up": ("gate_up_proj", "up_proj"), "down": ("down_proj",)}
_ROLES = {spelling: role for role, spellings in _SPELLINGS.items() for spelling in spellings}


@dataclass(frozen=True)
class Entry:
    """A tensor of the checkpoint, or the several of a quantized matrix. No file is opened until it is used."""

    name: str
    tensors: Tensors
    checkpoint: Checkpoint
    scheme: Scheme | None
    converter: Any = None
    place: int = 0
    """Among the converter's sources."""
    spare_bias: str | None = None
    """One that the checkpoint has for a quantized matrix, and the model has not."""

    @property
    def steps(self) -> list[str]:
        return [type(operation).__name__ for operation in getattr(self.converter, "operations", ())]

    @property
    def is_quantized(self) -> bool:
        return self.tensors != {"codes": self.name}

    def matrix(self) -> Matrix:
        parts = {role: self.checkpoint.find(name) for role, name in self.tensors.items()}
        if self.spare_bias:
            check_zero(self.checkpoint.find(self.spare_bias), "the model has no such bias")
        if self.scheme is not None and self.is_quantized:
            return quantized(self.name, self.scheme, parts)
        if not (values := parts["codes"]).dtype.is_floating_point or values.dtype.itemsize == 1:
            raise bad_argument(f"{self.name} is {values.dtype}, and the checkpoint has no scales for it")
        return Floats(self.name, values)

    def __getitem__(self, index: Any) -> Tensor:
        """Transformers loads whatever it can index, one tensor at a time. It gets floats."""
        if not self.is_quantized:
            stored = self.checkpoint.find(self.name)
            is_codes = stored.dtype.itemsize == 1 and (stored.dtype.is_floating_point or self.name.endswith("weight"))
            if is_codes and not any("Dequantize" in step for step in self.steps):
                self.matrix()  # Raises, where a cast would leave out the scales.
            return stored.read()[index]
        whole = self.matrix()
        if len(whole.shape) > 3:
            raise bad_argument(f"{self.name} is quantized, and has shape {list(whole.shape)}, which is no matrix's")
        matrices = [whole.expert(index) for index in range(whole.shape[0])] if len(whole.shape) == 3 else [whole]
        values = [matrix.read(range(matrix.shape[0]), torch.float32).dequantize() for matrix in matrices]
        return torch.stack(values).view(whole.shape)[index]


class Sources:
    """The checkpoint's entries by the parameter that each belongs to."""

    def __init__(self, checkpoint: Checkpoint, names: Collection[str], scheme: Scheme | None, outline: Any) -> None:
        self._checkpoint, self._weights = checkpoint, outline.state_dict()
        self._prefix = outline.base_model_prefix
        mapping = get_model_conversion_mapping(outline)
        self._renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        self._converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        converter_of = {pattern: entry for entry in self._converters for pattern in entry.source_patterns}

        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self.unused: dict[str, Entry] = {}
        matrices = gather(names, self._is_parameter) if scheme else {name: {"codes": name} for name in names}
        for name, tensors in matrices.items():
            target, pattern = self._locate(name)
            converter = converter_of.get(pattern)
            place = converter.source_patterns.index(pattern) if converter else 0
            entry = Entry(name, tensors, checkpoint, scheme, converter, place)
            if target is not None:
                self.entries[target].append(entry)
            elif not bears_on_no_weight(name):
                self.unused[name] = entry
        self._refuse_strays(scheme)

    def _refuse_strays(self, scheme: Scheme | None) -> None:
        """A tensor that nothing reads must not be one that changes a matrix's values."""
        quantized_in = {
            entry.name.rpartition(".")[0]: (entries, index)
            for entries in self.entries.values()
            for index, entry in enumerate(entries)
            if entry.is_quantized
        }
        for name in list(self.unused):
            for module in (module for module in modules_around(name) if module in quantized_in):
                entries, index = quantized_in[module]
                if name != f"{module}.bias":
                    raise bad_argument(f"symfuse cannot apply {name} to the quantized {entries[index].name}")
                entries[index] = replace(entries[index], spare_bias=self.unused.pop(name).name)
            for owner in possible_owners(name):
                if (target := self._locate(owner)[0]) is not None and self._weights[target].ndim > 1:
                    why = f"cannot apply it to {owner}" if scheme else "finds no quantization_config that explains it"
                    raise bad_argument(f"the checkpoint has {name}, and symfuse {why}")

    def dense(self, target: str) -> list[Entry] | None:
        """The entries whose rows make up a linear layer's weight, or None if only Transformers can convert them."""
        entries = sorted(self.entries.get(target, ()), key=lambda entry: entry.place)
        if len(entries) == 1 and not entries[0].steps:
            return entries
        if entries and entries[0].steps == ["Concatenate"] and entries[0].converter.operations[0].dim == 0:
            return entries
        return None

    def check_pieces(self, target: str) -> None:
        """Where Transformers cannot join a parameter's tensors, its error names none of them."""
        entries, shape = self.entries[target], self._weights[target].shape
        if entries[0].steps == ["Concatenate"] and entries[0].converter.operations[0].dim == 0:
            for matrix in (entry.matrix() for entry in entries):
                matrix.check((*matrix.shape[:1], *shape[1:]))

    def experts(self, experts: Experts, weight: str) -> Projection | None:
        """One of an experts module's weights, or None if only Transformers can convert it."""
        target = f"{experts.name}.{weight}"
        if not (entries := self.entries.get(target)):
            return self._second_target(experts, weight)
        steps = [step for step in entries[0].steps if not step.endswith("DequantizeExperts") or len(entries) > 1]
        if all(_ONE_EXPERT.search(entry.name) for entry in entries):
            return _OneByOne(experts, weight, entries, 0) if set(steps) <= _ONE_BY_ONE_STEPS else None
        if single := next((entry for entry in entries if _ONE_EXPERT.search(entry.name)), None):
            raise bad_argument(f"the checkpoint has {target} both stacked and in parts, such as {single.name}")
        if steps == ["Concatenate"] and len(entries) == 2:
            return _TwoStacks(experts, {("gate", "up")[entry.place]: entry for entry in entries})
        if len(entries) == 1 and steps in ([], ["Transpose"], ["Interleave"]):
            return _stack(experts, weight, entries[0], steps)
        return None

    def biases(self, experts: Experts) -> dict[str, Tensor]:
        """Stacks those that the checkpoint has one by one, for which Transformers has no rule."""
        stacks: dict[str, Tensor] = {}
        for role, weight in experts.roles.items():
            entries = self.entries.get(target := f"{experts.name}.{weight}_bias")
            if not entries or not all(_ONE_EXPERT.search(entry.name) and not entry.steps for entry in entries):
                continue
            count, outputs, _ = experts.stack_shape(weight)
            stack = stacks.setdefault(target, torch.empty(count, outputs))
            one_by_one = _OneByOne(experts, f"{weight}_bias", entries, 0)
            for expert, bias in enumerate(stack[:, rows_of(role, outputs, experts.is_gated, experts.is_interleaved)]):
                entry = one_by_one.entry(expert, role)
                entry.matrix().check(tuple(bias.shape))
                bias.copy_(entry[...])
        return stacks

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

    def _is_parameter(self, name: str) -> bool:
        target, pattern = self._target(name)
        return target is not None and pattern is None

    def _locate(self, name: str) -> tuple[str | None, str | None]:
        """The parameter that a tensor belongs to, and the pattern of the converter that takes it there."""
        target, pattern = self._target(name)
        if target is None and (match := _ONE_EXPERT.search(name)):
            return self._stack_for(name[: match.start()], _ROLES.get(match[2]), match[3]), None
        return target, pattern

    def _target(self, name: str) -> tuple[str | None, str | None]:
        target, pattern = rename_source_key(name, self._renamings, self._converters, self._prefix, self._weights)
        if target in self._weights:
            return target, pattern
        return name if name in self._weights else None, None

    def _stack_for(self, module: str, role: str | None, kind: str) -> str | None:
        """Quantizers write experts one by one, even for the families that Transformers knows only stacked."""
        if module.endswith(".experts.experts"):  # Earlier releases of llm-compressor kept them in a list of that name.
            module = module.removesuffix(".experts")
        stacks = (f"{module}.{stack}{'_bias' * (kind == 'bias')}" for stack in _STACKS.get(role or "", ()))
        return next(filter(None, (self._target(stack)[0] for stack in stacks)), None)


_ONE_BY_ONE_STEPS = {"MergeModulelist", "Concatenate", "ErnieFuseAndSplitTextVisionExperts"}


class _OneByOne:
    def __init__(self, experts: Experts, weight: str, entries: list[Entry], first: int) -> None:
        self._experts, self._target = experts, f"{experts.name}.{weight}"
        self._entries: dict[tuple[int, str | None], Entry] = {}
        for entry in entries:
            number, spelling, _ = _ONE_EXPERT.findall(entry.name)[0]
            if (other := self._entries.setdefault((int(number) - first, _ROLES.get(spelling)), entry)) is not entry:
                raise bad_argument(f"the checkpoint has both {other.name} and {entry.name} for one matrix")
            if int(number) >= experts.count and "ErnieFuseAndSplitTextVisionExperts" not in entry.steps:
                raise bad_argument(f"the checkpoint has {entry.name}, and the model has {experts.count} experts")

    def entry(self, expert: int, role: str) -> Entry:
        if (entry := self._entries.get((expert, role))) is None:
            spellings = " or ".join(_SPELLINGS[role][:2])
            raise bad_argument(f"the checkpoint lacks {spellings} of expert {expert} for {self._target}")
        return entry

    def __call__(self, expert: int, role: str) -> Rows:
        return Rows.of(self.entry(expert, role).matrix().check(self._experts.shape(role)))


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
