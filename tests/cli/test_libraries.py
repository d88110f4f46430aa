"""Where the loader looks for libraries."""

import re
import subprocess

from conftest import PROGRAM

BUILD = PROGRAM.parents[1]


def unsafe_search_paths(*folders):
    """The RUNPATH or RPATH of each binary that has an entry which depends on the current folder."""
    files = [file for folder in folders for file in folder.rglob("*") if file.is_file() and not file.is_symlink()]
    paths = {}
    for file in files:
        with file.open("rb") as stream:
            if stream.read(4) != b"\x7fELF":
                continue
        dynamic = subprocess.check_output(["readelf", "--dynamic", file], text=True)
        paths[str(file)] = re.findall(r"\((?:RUNPATH|RPATH)\).*\[(.*)\]", dynamic)
    assert any(paths.values())
    entries = {file: [entry for path in found for entry in path.split(":")] for file, found in paths.items()}
    return {file: each for file, each in entries.items() if not all(one.startswith(("/", "$ORIGIN")) for one in each)}


def plant_libraries(folder):
    for name in ("libgcc_s.so.1", "libstdc++.so.6", "libhwloc.so.15", "libgomp.so.1", "libucp.so.0", "libm.so.6"):
        (folder / name).write_text("not a library")


def test_nothing_is_loaded_from_the_current_folder(symfuse):
    plant_libraries(symfuse.folder)
    assert symfuse.json("allgather", "--pes", 2, env={"SYMFUSE_TRANSPORT": "ucx"})["verified"] is True


def test_no_binary_searches_the_current_folder():
    """An installed binary keeps the RUNPATH that it has here."""
    assert unsafe_search_paths(BUILD / "bin", BUILD / "lib", BUILD / "python") == {}
