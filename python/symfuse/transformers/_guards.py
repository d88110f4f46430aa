"""Refuses what would silently leave out the weights that symfuse has packed."""

import functools
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import PreTrainedModel

from symfuse._errors import bad_argument
from symfuse.transformers._experts import MERGE_IT_FIRST, is_experts

_PACKED = "which symfuse has packed and spread over the PEs"


class _Uncopyable:
    def __reduce__(self) -> NoReturn:
        raise bad_argument(f"copying or pickling the model would lose the weights {_PACKED}; load it again instead")


class _Absent(Tensor):  # type: ignore[misc]
    """A packed weight in a state dictionary. It has its shape and type, and whatever needs its values is refused.

    `state_dict` itself cannot refuse, since PEFT calls it to save and to load an adapter.
    """

    _DESCRIPTIONS = frozenset({"__get__", "__len__", "dim", "element_size", "is_floating_point", "numel", "size"})

    def __new__(cls, weight: Tensor) -> Any:
        return Tensor._make_wrapper_subclass(cls, weight.shape, dtype=weight.dtype, device=weight.device)

    def __repr__(self) -> str:
        return f"<{list(self.shape)} of {self.dtype}, {_PACKED}>"

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        self.__torch_dispatch__()

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in cls._DESCRIPTIONS:
            cls.__torch_dispatch__()
        return super().__torch_function__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, *_: object, **__: object) -> NoReturn:
        raise bad_argument(f"saving or copying the state would lose the weights {_PACKED}; use the original model's")


def guard(module: Any, weights: Sequence[str]) -> None:
    """Call it while the module has these `weights`, and before it is given any closure, which pickling would meet."""
    module._symfuse_guard = _Uncopyable()
    module._symfuse_absent = {name: _Absent(getattr(module, name)) for name in weights}
    module.register_state_dict_post_hook(_mark_packed_weights)
    module.register_load_state_dict_pre_hook(_keep_packed_weights)


def guard_twins(model: Any, layers: Collection[Any]) -> None:
    """New values for the embeddings would not reach a packed head that is tied to them. Call it before packing."""
    packed = {id(layer.weight) for layer in layers}
    for module in set(model.modules()).difference(layers):
        if any(id(parameter) in packed for parameter in module.parameters(recurse=False)):
            module.register_load_state_dict_pre_hook(_keep_packed_weights)


def placeholder(stack: Tensor) -> torch.nn.Parameter:
    """An empty parameter in the place of a stack of experts. Pickling the model's parameters meets its guard."""
    empty = torch.nn.Parameter(stack.new_empty(len(stack), 0, 0), requires_grad=False)
    empty._symfuse_guard = _Uncopyable()
    return empty


def guard_methods(model: Any) -> None:
    """Has these refuse before they write a file or cut the embeddings, in each part that has packed weights."""
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and any(map(_is_packed, part.modules())):
            part.save_pretrained = functools.partial(_save_an_adapter, part, part.save_pretrained)
            if _is_packed(getattr(part, "lm_head", None)):
                part.resize_token_embeddings = functools.partial(_keep_the_vocabulary, part)


def _is_packed(module: Any) -> bool:
    return hasattr(module, "_symfuse_absent")


def _keep_the_vocabulary(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
) -> Any:
    embeddings = model.get_input_embeddings()
    size = len(embeddings.weight)
    wanted = size if new_num_tokens is None else new_num_tokens
    if (wanted := wanted + -wanted % (pad_to_multiple_of or 1)) != size:
        raise bad_argument(f"{wanted} tokens in the place of {size} would resize the output head, {_PACKED}")
    return embeddings


def _save_an_adapter(model: Any, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A model that has loaded an adapter saves nothing else."""
    if not getattr(model, "_hf_peft_config_loaded", False):
        raise bad_argument(f"save_pretrained would lose the weights {_PACKED}")
    return save(*args, **kwargs)


def _mark_packed_weights(module: Any, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    state.update({prefix + name: absent for name, absent in module._symfuse_absent.items()})


def _keep_packed_weights(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """New values for them, or for their biases, are unexpected keys: an error, unless `strict=False`."""
    _metadata, _strict, _missing, unexpected, _errors = rest
    own = dict(module.named_parameters(recurse=False))
    for name, kept in (own | getattr(module, "_symfuse_absent", {})).items():
        given = state.pop(prefix + name, kept)
        if given is not kept and (isinstance(kept, _Absent) or not given.equal(kept.to(given))):
            warnings.warn(f"load_state_dict cannot change the weights {_PACKED}", stacklevel=1)
            unexpected.append(prefix + name)
    state |= {prefix + name: value for name, value in own.items()}


def _refuse_adapter(_parent: Any, name: str, module: Any) -> None:
    """PEFT wraps a module by making it the `base_layer` of its own, and offers no other place to object."""
    if name == "base_layer" and hasattr(module, "_symfuse") and is_experts(module):
        raise bad_argument(f"an adapter cannot change the experts, {_PACKED}; {MERGE_IT_FIRST}")


torch.nn.modules.module.register_module_module_registration_hook(_refuse_adapter)
