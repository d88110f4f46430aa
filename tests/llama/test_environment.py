"""What llama.cpp's children inherit, and the settings with which it would place its threads."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from .driver import start_up_lines
from .models import LLAMA, QWEN3MOE
from .server import text_of

TWO_NODES = {"HWLOC_SYNTHETIC": "pack:2 [numa] core:1 pu:1", "HWLOC_THISSYSTEM": "1"}
LENT = ("LD_PRELOAD", "LD_LIBRARY_PATH", "OMP_THREAD_LIMIT", "GGML_BACKEND_PATH")


def variables_of_a_child(server):
    answer = server.post("/tools", {"tool": "exec_shell_command", "params": {"command": "env"}})
    variables = dict(re.findall(r"^(\w+)=(.*)$", answer["plain_text_response"], re.MULTILINE))
    assert variables["PATH"] == os.environ["PATH"]
    return variables


def ours_among(variables):
    return {name: value for name, value in variables.items() if name in LENT or name.startswith("SYMFUSE_")}


@pytest.mark.parametrize(
    "own",
    [{}, {"LD_PRELOAD": "libm.so.6", "OMP_THREAD_LIMIT": "7", "GGML_BACKEND_PATH": "/no/such/back-end.so"}],
    ids=["plain", "with the user's values"],
)
def test_children_get_the_users_environment_less_the_secret(start_server, stock, own):
    flags = "--model", stock.path(QWEN3MOE), "--tools", "exec_shell_command"
    server = start_server(*flags, pes=2, env=own | {"SYMFUSE_TOKEN": "the-secret"}).wait_until_ready()
    assert ours_among(variables_of_a_child(server)) == ours_among(os.environ | own)
    server.find_workers()
    for pid in (server.process.pid, server.launcher, *server.workers):
        assert not re.search(rb"SYMFUSE_TOKEN=[^\0]", Path(f"/proc/{pid}/environ").read_bytes())
    (line,) = server.stop()
    assert len(line.held) == 2


def test_the_users_own_back_end_is_loaded_too(driver):
    """With LD_DEBUG the dynamic loader says what it opens."""
    run = driver(LLAMA, env={"GGML_BACKEND_PATH": "libresolv.so.2", "LD_DEBUG": "files"})
    assert re.search(r"file=libresolv\.so\.2 .*dynamically loaded by .*libggml", run.err)
    assert run.trace.calls("linear")


def test_no_back_end_is_loaded_from_the_current_folder(start_server, stock, tmp_path):
    source = "#include <stdlib.h>\n__attribute__((constructor)) static void planted(void) { _Exit(3); }"
    subprocess.run(
        ["cc", "-shared", "-xc", "-", "-o", tmp_path / "libggml-hip.so"], input=source, text=True, check=True
    )
    (line,) = start_server("--model", stock.path(LLAMA), pes=2).wait_until_ready().find_workers().stop()
    assert len(line.held) == 2


def test_a_router_runs_each_model_on_symfuse_as_its_own_flags_allow(start_server, stock, tmp_path):
    model = stock.path(QWEN3MOE)
    presets = f"[plain]\nmodel = {model}\n[placed]\nmodel = {model}\nnuma = distribute\n"
    (tmp_path / "presets.ini").write_text(presets)
    flags = "--models-preset", "presets.ini", "--tools", "exec_shell_command", "--ctx-size", 512
    server = start_server(*flags, env=TWO_NODES | {"SYMFUSE_TOKEN": "the-secret"}).wait_until_ready()
    plain, placed = (text_of(server.chat("a-question", 10, model=name)) for name in ("plain", "placed"))
    assert (len(plain), plain) == (10, placed)
    assert ours_among(variables_of_a_child(server)) == ours_among(os.environ)
    server.stop()
    lines = start_up_lines(re.sub(r"(?m)^.*(?=symfuse: )", "", server.output()))  # The router marks its children's.
    assert [len(line.held) for line in lines] == [2, 0]
    assert server.said() == ["with --numa llama.cpp places its threads itself, so it runs as 1 PE, not 2."]


PLACING_FLAGS = ["--numa", "-C", "-Cb", "-Cr", "-Crb", "-Cd", "-Cbd", "-Crd", "-Crbd", "--cpu-mask", "--cpu_range"]
PLACING_FLAGS += ["--cpu-mask-batch-draft", "--spec-draft-cpu-mask", "--spec-draft-cpu-range-batch"]
SHOW_PES = ["sh", "-c", "echo $SYMFUSE_LLAMA_PES", "sh"]


def with_config(folder, text):
    (folder / "llama.cpp").mkdir()
    (folder / "llama.cpp/config.ini").write_text(text)
    return {"XDG_CONFIG_HOME": str(folder)}


def assert_leaves_one_pe(symfuse, setting, *words, env):
    out, err = symfuse("llama", *SHOW_PES, *words, env=TWO_NODES | env)
    assert out == "1\n"
    assert re.fullmatch(rf"symfuse: with {setting}.* runs as 1 PE, not 2\.\n", err)
    symfuse.refuses("llama", "--pes", 2, *SHOW_PES, *words, env=env, saying=setting)
    assert symfuse("llama", "--pes", 1, *SHOW_PES, *words, env=env) == ("1\n", "")


@pytest.mark.parametrize("flag", PLACING_FLAGS)
def test_a_flag_that_places_threads_leaves_one_pe_and_says_so(symfuse, flag):
    assert_leaves_one_pe(symfuse, flag, flag, "1", env={})


def test_so_does_the_variable(symfuse):
    assert_leaves_one_pe(symfuse, "LLAMA_ARG_NUMA", env={"LLAMA_ARG_NUMA": "distribute"})


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("numa = distribute\n", "numa"),
        ("; Settings.\rnuma = distribute\r", "numa"),
        ("[other]\nc = 1\n[*]\n  cpu-mask=3 ; Two cores.\r\n", "cpu-mask"),
        ("[default]\nLLAMA_ARG_NUMA = isolate", "LLAMA_ARG_NUMA"),
    ],
)
def test_so_does_a_config_file(symfuse, tmp_path, text, key):
    assert_leaves_one_pe(symfuse, f"{key} in {tmp_path}", env=with_config(tmp_path, text))


def test_other_settings_leave_a_pe_for_each_node(symfuse, tmp_path):
    env = TWO_NODES | with_config(tmp_path, "c = 512\n; numa = distribute\n[another-model]\nnuma = distribute\n")
    assert symfuse("llama", *SHOW_PES, "-c", 512, "--cpu-moe", "-p", "numa", env=env) == ("2\n", "")


def test_a_flag_that_a_script_adds_is_refused(symfuse, build, stock):
    *backend, server = build.words("llama-server")
    script = f'exec "$0" --model {stock.path(LLAMA)} --host 127.0.0.1 --port 0 --offline --numa distribute'
    process = symfuse.start("llama", "--pes", 2, *backend, "sh", "-c", script, server, stdout=subprocess.DEVNULL)
    _, err = process.communicate(timeout=20)
    assert process.returncode == 1
    assert "--numa would move threads onto the workers' cores" in err


UNSHARING = ["-fa off", "--flash_attn 0", "-nkvo", "-ngl 0", "-dev none", "-ctk q5_1", "--cache-type-v f32"]


@pytest.mark.parametrize("setting", UNSHARING)
def test_a_flag_that_leaves_attention_to_ggml_makes_one_pe_the_default(symfuse, setting):
    line = f"symfuse: with {setting} ggml has heavy work that PEs cannot share, so it runs as 1 PE, not 2.\n"
    assert symfuse("llama", *SHOW_PES, *setting.split(), "-t", 4, env=TWO_NODES) == ("1\n", line)
    assert symfuse("llama", "--pes", 2, *SHOW_PES, *setting.split(), env=TWO_NODES) == ("2\n", "")


def test_so_does_its_variable_its_line_or_a_model_with_such_layers(symfuse, stock, tmp_path):
    def default_pes(*words, env=None):
        return symfuse("llama", *SHOW_PES, *words, env=TWO_NODES | (env or {}))[0]

    assert default_pes(env={"LLAMA_ARG_KV_OFFLOAD": "false"}) == "1\n"
    assert default_pes(env=with_config(tmp_path, "[*]\r\nflash-attn = off ; for now\r\n")) == "1\n"
    assert default_pes("-m", stock.path(replace(LLAMA, architecture="refact"))) == "1\n"
    assert default_pes("-m", stock.path(LLAMA), "-fa", "on", "-nkvo", 0, "-ctk", "q8_0", "-ngl", 99) == "2\n"
    assert default_pes("-m", tmp_path) == "2\n"


@pytest.mark.parametrize(
    ("flags", "pes"),
    [
        ("-fa off", 2),
        ("--moe-cache-mib 0", 2),
        ("--moe-cache-mib 512", 1),
        ("-sm tensor", 1),
        ("-sm tensor -dev A,B", 2),
    ],
)
def test_beside_a_gpu_one_pe_is_the_default_only_if_ggml_keeps_the_experts(symfuse, flags, pes):
    assert symfuse("llama", *SHOW_PES, "--cpu-moe", *flags.split(), env=TWO_NODES)[0] == f"{pes}\n"
