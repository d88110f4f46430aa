"""All that is used of Transformers beyond its documented interface."""

import transformers

from symfuse._versions import private_names_of

with private_names_of("transformers"):
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    get_stopping_criteria = transformers.GenerationMixin._get_stopping_criteria
    uses_attention_interface = transformers.PreTrainedModel._can_set_attn_implementation.__func__

__all__ = [
    "ALL_EXPERTS_FUNCTIONS",
    "WeightConverter",
    "WeightRenaming",
    "get_model_conversion_mapping",
    "get_stopping_criteria",
    "rename_source_key",
    "uses_attention_interface",
]
