"""Refuses what would silently leave out the weights that symfuse has packed."""

import warnings
from typing import Any, NoReturn

import torch

from symfuse._errors import bad_argument
from symfuse.transformers._experts import MERGE_IT_FIRST, is_experts

_PACKED = "which symfuse has packed and spread over the PEs"


class _Uncopyable:
    def __reduce__(self) -> NoReturn:
        raise bad_argument(f"copying or pickling the model would lose the weights {_PACKED}; load it again instead")


def guard(module: Any) -> None:
    """Call it before the module is given any closure, so that pickling meets this first."""
    module._symfuse_guard = _Uncopyable()
    module.register_state_dict_pre_hook(_warn_of_missing_weights)
    module.register_load_state_dict_pre_hook(_keep_packed_weights)


def refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise bad_argument(f"save_pretrained would lose the experts, {_PACKED}")


def _warn_of_missing_weights(*_: object) -> None:
    warnings.warn(f"state_dict lacks the weights {_PACKED}", stacklevel=1)


def _keep_packed_weights(module: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """New values for them are unexpected keys: an error, unless the caller has asked for `strict=False`."""
    _metadata, _strict, _missing, unexpected, _errors = rest
    own = {prefix + name: value for name, value in module.named_parameters(recurse=False)}
    for key in (key for key in (*own, f"{prefix}weight") if key in state):
        if not (given := state.pop(key)).equal(own.get(key, given.new_empty(0)).to(given)):
            warnings.warn(f"load_state_dict cannot change the weights {_PACKED}", stacklevel=1)
            unexpected.append(key)
    state |= own


def _refuse_adapter(_parent: Any, name: str, module: Any) -> None:
    """PEFT wraps a module by making it the `base_layer` of its own, and offers no other place to object."""
    if name == "base_layer" and hasattr(module, "_symfuse") and is_experts(module):
        raise bad_argument(f"an adapter cannot change the experts, {_PACKED}; {MERGE_IT_FIRST}")


torch.nn.modules.module.register_module_module_registration_hook(_refuse_adapter)
