import importlib
import sys
import tomllib

import pytest

import symfuse.transformers

from .jobs import ROOT, forked

PRIVATE = [
    ("torch._library.effects", "EffectType", symfuse.torch._ops, "torch 2.11 to"),
    ("torch.distributed.distributed_c10d", "_world", symfuse.torch._backend, "torch 2.11 to"),
    ("transformers.core_model_loading", "rename_source_key", symfuse.transformers._private, "transformers 5.17 to"),
]


@pytest.mark.parametrize(("module", "name", "ours", "versions"), PRIVATE)
def test_a_missing_private_name_gives_the_supported_versions(module, name, ours, versions):
    def without_it(_):
        delattr(sys.modules[module], name)
        with pytest.raises(ImportError, match=f"symfuse supports {versions} .* lacks .*{name}"):
            importlib.reload(ours)
        return True

    assert forked(1, without_it) == [True]


def test_the_oldest_releases_that_are_tested_are_those_that_the_package_allows():
    allowed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["transformers"]
    pinned = (ROOT / "tests/python/oldest/requirements.txt").read_text().splitlines()
    for requirement in allowed:
        assert requirement.split(",")[0].replace(">=", "==") + ".0" in pinned
