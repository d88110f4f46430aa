"""`symfuse llama` itself."""

import pytest

from .driver import BACKEND, CONDA_BACKEND, DRIVER
from .models import LLAMA

MEETING = "--rendezvous tcp://127.0.0.1:8766"  # The flags are refused before anything goes there.


@pytest.mark.parametrize(
    ("words", "saying"),
    [
        ("", "llama needs a program"),
        ("--pes 2", "llama needs a program"),
        ("--pes 0 true", "--pes"),
        ("--pes two true", "--pes"),
        ("--pes", "--pes"),
        ("--fast true", "--fast"),
        ("--pes 2 --local-pes 1 true", "need a --rendezvous"),
        (f"--pes 2 {MEETING} true", "without --local-pes there are none"),
        (f"--pes 2 {MEETING} --first-pe 1 true", "true must be PE 0"),
        (f"--pes 2 {MEETING} --first-pe 2", "--first-pe is 2, but the job has 2 PEs"),
        (f"{MEETING} --first-pe 1", "workers need the --pes and the --rendezvous"),
        ("--pes 2 --first-pe 1", "workers need the --pes and the --rendezvous"),
        ("--backend missing.so true", "the back end missing.so is not a file"),
        ("--backend . true", "the back end . is not a file"),
    ],
)
def test_bad_flags_are_refused_in_one_line(symfuse, words, saying):
    symfuse.refuses("llama", *words.split(), saying=saying)


def test_a_missing_program_is_named(symfuse):
    symfuse.refuses("llama", "llama-missing", saying="cannot run llama-missing", status=127)


def test_the_program_gets_its_arguments_untouched_and_gives_its_status(symfuse):
    script = 'echo "$@"; exit 7'
    words = ["sh", "-c", script, "sh", "--pes", "-n", "--help"]
    assert symfuse("llama", "--pes", 2, *words, status=7) == ("--pes -n --help\n", "")


def test_a_script_passes_the_back_end_on_to_the_program_that_it_starts(driver, stock):
    expected = driver(LLAMA)
    words = ["sh", "-c", '"$@" && true', "sh", DRIVER, stock.path(LLAMA)]
    assert driver.symfuse("llama", "--pes", 1, *words) == ("", expected.err)


def test_a_file_that_is_no_back_end_is_refused_in_one_line(symfuse):
    (symfuse.folder / "text.so").write_text("words")
    symfuse.refuses("llama", "--backend", "text.so", DRIVER, saying="text.so", status=1)


def test_a_back_end_for_an_older_ggml_is_refused_in_one_sentence(symfuse):
    symfuse.refuses("llama", "--backend", CONDA_BACKEND, DRIVER, saying="was built for ggml 0.12.0", status=1)


def test_a_back_end_for_a_newer_ggml_is_refused_in_one_sentence(symfuse, conda_server):
    words = ["llama", "--backend", BACKEND, conda_server, "--version"]
    symfuse.refuses(*words, saying="and the program has ggml 0.12.0, so build it again", status=1)
