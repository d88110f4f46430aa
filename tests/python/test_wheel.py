"""Installs the package as its users do, in new environments outside the checkout."""

import functools
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from test_libraries import unsafe_search_paths

from .jobs import ROOT, command, script

pytestmark = pytest.mark.full
needs_conda = pytest.mark.skipif(not shutil.which("micromamba"), reason="conda-forge's packages need micromamba")

EXAMPLE = ROOT / "examples/moe_layer.py"
TOOLS = ROOT / "build-wheel/tools"
BUILD_SECONDS = 3600
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "oob_tcp_if_include", "lo"]


@dataclass
class Environment:
    prefix: Path

    def run(self, *words: object, env: dict[str, str] | None = None, **options: object) -> str:
        active = {"PYTHONPATH": "", "PATH": f"{self.prefix}/bin:{os.environ['PATH']}"}
        return command(*words, env=active | (env or {}), cwd=self.prefix, **options)

    def python(self, source: str, *words: object, **options: object) -> str:
        return self.run("python", script(self.prefix, source), *words, **options)

    def install(self, requirement: object) -> None:
        self.run("python", "-m", "pip", "install", requirement, timeout=BUILD_SECONDS)

    @property
    def package(self) -> Path:
        (package,) = {path.resolve() for path in self.prefix.glob("lib/*/site-packages/symfuse")}
        return package


def virtual_environment(folder: Path, python: object = sys.executable) -> Environment:
    command(python, "-m", "venv", folder / "an environment", env={"PYTHONPATH": ""})
    return Environment(folder / "an environment")


def conda_environment(folder: Path, *packages: str) -> Environment:
    create = ["micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"]
    command(*create, "--prefix", folder / "conda", "pip", *packages, timeout=BUILD_SECONDS)
    return Environment(folder / "conda")


def check_examples(environment: Environment) -> None:
    assert '"verified":true' in environment.run("symfuse", "moe", "--json").replace(" ", "")
    lines = sorted(environment.run("symfuse", "run", "-n", 2, "python", EXAMPLE).splitlines())
    assert [line[:4] for line in lines] == ["PE 0", "PE 1"]
    assert environment.run("python", EXAMPLE) == f"{lines[0]}\n"

    # These two load the modules, and the system's UCX and PMIx.
    over_ucx = {"SYMFUSE_TRANSPORT": "ucx", "UCX_NET_DEVICES": "lo"}
    assert sorted(environment.run("symfuse", "run", "-n", 2, "python", EXAMPLE, env=over_ucx).splitlines()) == lines
    assert sorted(environment.run(*MPIRUN, "-n", 2, "python", EXAMPLE).splitlines()) == lines


def check_files(environment: Environment) -> None:
    package = environment.package
    assert (package / "py.typed").exists()
    assert unsafe_search_paths(package) == {}
    base_system = ("linux-vdso", "ld-linux", "libc.", "libm.", "libdl.", "libpthread.", "libgcc_s.")
    for binary in (package / "bin/symfuse", *package.glob("_core*.so")):
        for line in command("ldd", binary).splitlines():
            assert str(package) in line or any(name in line for name in base_system), line
    shipped = {library.name for library in (package / "lib").iterdir()}
    assert {"libsymfuse-pmix.so", "libsymfuse-ucx.so"} <= shipped
    assert any("Apache" in notice.read_text() for notice in package.glob("notices/libssl*/*"))
    assert not [name for name in shipped if name.startswith(("libucp", "libucs", "libpmix"))]
    assert not [name for name in shipped if "symfuse" not in name], "another package could ask for these names"
    assert " u " not in command("nm", "--dynamic", package / "lib/libstdc++-symfuse.so"), "the loader would share these"


def check_exceptions(environment: Environment) -> None:
    """With a C++ runtime in each binary, one that the library threw would seem to be in flight for ever."""
    source = """
        import ctypes, os, sys
        ctypes.CDLL("libstdc++.so.6", os.RTLD_GLOBAL)  # As PyTorch does.
        import symfuse

        world = symfuse.init()
        try:
            symfuse.init(pe=0, pes=2, rendezvous="nowhere")
        except symfuse.InvalidArgumentError:
            pass
        if world.pe == 0:
            try:
                world.barrier()
            except symfuse.PeerLostError as error:
                print(error)
        del world
    """
    path = script(environment.prefix, source)
    assert environment.run("symfuse", "run", "-n", 2, "python", path) == "barrier: PE 1 left the job\n"

    source = """
        import symfuse
        try:
            symfuse.spawn(lambda world: None, pes=2, transport="ucx")
        except symfuse.Error as error:
            print(error)
    """
    assert "UCX" in environment.python(source, env={"UCX_TLS": "none-of-them"})


def check_install(environment: Environment) -> None:
    check_examples(environment)
    check_files(environment)
    check_exceptions(environment)


def check_beside_pytorch(environment: Environment) -> None:
    source = """
        import sys
        for name in sys.argv[1:]:
            __import__(name)
        import symfuse, torch
        print(symfuse.spawn(lambda world: world.all_reduce(torch.ones(1)).item(), pes=2))
        with open("/proc/self/maps") as maps:
            runtimes = [line.split()[-1] for line in maps if "/libstdc++.so" in line or "/libgcc_s.so" in line]
        print(*{path.rpartition("/")[0] for path in runtimes})
    """
    for order in (["symfuse", "torch"], ["torch", "symfuse"]):
        assert environment.python(source, *order) == f"[2.0, 2.0]\n{environment.prefix}/lib\n"


def test_a_wheel_carries_what_it_needs(tmp_path: Path) -> None:
    pip_wheel = [sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, ROOT]
    command(*pip_wheel, env={"PYTHONPATH": ""}, timeout=BUILD_SECONDS)
    environment = virtual_environment(tmp_path)
    environment.install(*tmp_path.glob("symfuse-*.whl"))
    check_install(environment)


def test_an_install_from_git(tmp_path: Path) -> None:
    environment = virtual_environment(tmp_path)
    environment.install(f"git+file://{ROOT}")
    check_install(environment)


@needs_conda
def test_a_source_install_works_beside_condas_pytorch(tmp_path: Path) -> None:
    environment = conda_environment(tmp_path, "python=3.13", "pytorch-cpu", "numpy")
    environment.install(ROOT)
    check_beside_pytorch(environment)
    check_install(environment)


@pytest.fixture(scope="module")
def portable_wheels(tmp_path_factory: pytest.TempPathFactory) -> Path:
    folder = tmp_path_factory.mktemp("wheels")
    command(ROOT / "scripts/wheel.sh", "--out", folder, env={"PYTHONPATH": ""}, timeout=BUILD_SECONDS)
    return folder


def wheel_for(python: str, folder: Path) -> Path:
    tags = "cp311-cp311" if python == "3.11" else "cp312-abi3"
    (wheel,) = folder.glob(f"symfuse-*-{tags}-manylinux_2_28_x86_64.whl")
    return wheel


@needs_conda
@pytest.mark.parametrize("python", ["3.11", "3.12"])
def test_a_portable_wheel_in_a_virtual_environment(tmp_path: Path, portable_wheels: Path, python: str) -> None:
    builders, wheel = ROOT / f"build-wheel/python{python}/bin", wheel_for(python, portable_wheels)
    oldest_glibc = re.search(r'tag:\s+"manylinux_2_(\d+)_x86_64"', command(builders / "auditwheel", "show", wheel))
    assert int(oldest_glibc[1]) <= 28
    environment = virtual_environment(tmp_path, shutil.which(f"python{python}", path="/usr/bin") or builders / "python")
    environment.install(wheel)
    check_install(environment)


@needs_conda
@pytest.mark.parametrize("python", ["3.11", "3.14"])
def test_a_portable_wheel_beside_condas_pytorch(tmp_path: Path, portable_wheels: Path, python: str) -> None:
    environment = conda_environment(tmp_path, f"python={python}", "pytorch-cpu", "numpy")
    environment.install(wheel_for(python, portable_wheels))
    check_beside_pytorch(environment)
    check_install(environment)


@needs_conda
def test_a_portable_wheel_runs_on_glibc_2_28(tmp_path: Path, portable_wheels: Path) -> None:
    environment = virtual_environment(tmp_path, ROOT / "build-wheel/python3.12/bin/python")
    environment.install(wheel_for("3.12", portable_wheels))
    libraries = TOOLS / "x86_64-conda-linux-gnu/sysroot/lib64"
    loader = [libraries / "ld-linux-x86-64.so.2", "--inhibit-cache", "--library-path", f"{libraries}:{TOOLS}/lib"]
    run = functools.partial(environment.run, *loader)

    python = environment.prefix / "bin/python"
    assert run(python, "-c", "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))") == "glibc 2.28\n"
    assert run(python, EXAMPLE) == environment.run(python, EXAMPLE)
    assert '"verified":true' in run(environment.package / "bin/symfuse", "moe", "--json").replace(" ", "")
