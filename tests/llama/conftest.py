"""Needs what `scripts/test.sh llama` builds."""

import pytest
from conftest import rendezvous, symfuse
from test_hosts import hosts

from .driver import CONDA, Driver, Stock

__all__ = ["hosts", "rendezvous", "symfuse"]


@pytest.fixture(scope="session")
def stock(tmp_path_factory):
    return Stock(tmp_path_factory.mktemp("stock"))


@pytest.fixture
def driver(symfuse, stock):
    return Driver(symfuse, stock)


@pytest.fixture
def conda_server():
    if not (program := CONDA / "bin/llama-server").exists():
        pytest.skip("conda-forge's llama.cpp is not installed; scripts/test.sh llama does that with micromamba")
    return program
