"""Needs what `scripts/test.sh llama` builds."""

from contextlib import ExitStack, closing

import pytest
from conftest import rendezvous, symfuse
from test_hosts import hosts

from .driver import CONDA, Driver, Stock
from .server import CONDA_BUILD, PINNED_BUILD, Server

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


@pytest.fixture(params=["conda", pytest.param("pinned", marks=pytest.mark.full)])
def build(request):
    if request.param == "pinned":
        return PINNED_BUILD
    request.getfixturevalue("conda_server")
    return CONDA_BUILD


@pytest.fixture
def start_server(build, tmp_path):
    with ExitStack() as servers:
        yield lambda *flags, **options: servers.enter_context(closing(Server(tmp_path, build, *flags, **options)))
