"""Runs a mixture-of-experts model of Transformers 5 on symfuse, spread over PEs."""

from symfuse.transformers._loading import from_pretrained
from symfuse.transformers._model import expert_load, parallelize, serve

__all__ = ["expert_load", "from_pretrained", "parallelize", "serve"]
