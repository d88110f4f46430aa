"""Weights that are damaged, do not fit, or are put to another use than a product."""

import re
import subprocess
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest

from .driver import PASSES, each_of, memory_of, start_up_lines
from .model_files import size_of, write_hollow_model, write_model
from .models import CLEF, CODESHELL, EXPERT_STEMS, FLOATS, LARGE, LLAMA, MERGED_GATE_AND_UP, QWEN3MOE, of_size
from .server import PINNED_BUILD, Server
from .tolerance import assert_within_rounding


@pytest.mark.parametrize("pes", [1, 2])
@pytest.mark.parametrize("flags", [[], ["--no-devices"]], ids=["layers", "weights alone"])
def test_a_model_may_take_its_embeddings_from_its_head(driver, stock, pes, flags):
    run = driver(CODESHELL, *flags, pes=pes)
    assert_within_rounding(run.logits, stock, CODESHELL)
    assert run.trace.calls("linear")["output.weight"] == PASSES


@pytest.mark.full
@pytest.mark.parametrize("model", [CLEF, replace(CLEF, tied=True)], ids=["own head", "tied"])
def test_a_model_may_look_up_rows_of_its_head(stock, tmp_path, model):
    question = {"type": "choice", "instructions": "which-one", "criteria": dict.fromkeys(["left", "right", "neither"])}

    def decide(pes):
        with closing(
            Server(tmp_path, PINNED_BUILD, "--model", stock.path(model), "--ctx-size", 512, pes=pes)
        ) as server:
            answer = server.wait_until_ready().post(
                "/v1/systemone", {"state": "a-fork", "questions": {"way": question}}
            )
            assert [line.taken > 0 for line in server.stop()] == ([True] if pes else [])
            return answer["answers"]["way"]["probabilities"]

    expected = decide(pes=0)
    assert max(expected.values()) - min(expected.values()) > 0.02
    assert decide(pes=2) == pytest.approx(expected, abs=0.002)


def test_training_is_refused_before_it_starts(symfuse, build, stock, tmp_path):
    (tmp_path / "text.txt").write_text("some-text-to-learn-" * 100)
    (out := tmp_path / "out.gguf").write_text("an earlier result")
    flags = ["--model", stock.path(LLAMA, dequantized=True), "--file", "text.txt", "-o", out, "-fa", "off"]
    flags += ["-c", 256, "-b", 256, "-ub", 256, "--epochs", 1, "--threads", 1]
    stdout, err = symfuse("llama", *build.words("llama-finetune"), *flags, status=1)
    assert "llama-finetune would train weights that symfuse has packed; run it by itself" in err
    assert "loss=" not in stdout + err
    assert out.read_text() == "an earlier result"


@pytest.mark.full
def test_so_is_an_rpc_server(symfuse):
    _, err = symfuse("llama", *PINNED_BUILD.words("ggml-rpc-server"), "--host", "127.0.0.1", status=1)
    assert "would serve weights that symfuse has packed" in err


def tensors_in(path):
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


@pytest.mark.parametrize("pes", [1, 3])
def test_a_saved_model_has_the_tensors_that_were_loaded(driver, stock, pes):
    driver(LARGE, "--save", "out.gguf", pes=pes)
    assert tensors_in(driver.folder / "out.gguf") == tensors_in(stock.path(LARGE))


@pytest.mark.parametrize(("pes", "transport"), [(1, "shm"), (3, "shm"), (2, "tls")])
@each_of({"gate and up in one": MERGED_GATE_AND_UP, "floats": FLOATS, "large": LARGE})
def test_any_part_of_a_weight_can_be_read_back(driver, stock, model, pes, transport):
    driver(model, "--read-weights", pes=pes, env={"SYMFUSE_TRANSPORT": transport})
    expected = tensors_in(stock.path(model))
    for name in model.named("attn_output", "ffn_gate_up_exps", *EXPERT_STEMS, model.head):
        assert (driver.folder / name).read_bytes() == expected[name], name


@pytest.mark.parametrize(
    ("name", "block"),
    [("blk.1.ffn_up_exps.weight", 0), ("blk.1.ffn_up_exps.weight", -1), ("blk.0.attn_output.weight", -1)],
    ids=["experts on PE 0", "experts on PE 1", "dense on PE 1"],
)
def test_a_scale_that_is_not_finite_fails_the_load_with_the_tensors_name(start_server, tmp_path, name, block):
    write_model(QWEN3MOE, path := tmp_path / "damaged.gguf")
    (tensor,) = (each for each in gguf.GGUFReader(path, "r+").tensors if each.name == name)
    blocks = tensor.data.reshape(-1, gguf.GGML_QUANT_SIZES[tensor.tensor_type][1])
    blocks[block, :2] = np.array([np.nan], np.float16).view(np.uint8)  # A block of Q4_K starts with its scale.
    server = start_server("--model", path, pes=2)
    assert server.wait_for_end(20) != 0
    assert server.said()[0].startswith(f"cannot load {name}: ")
    assert "listening on" not in server.output()


def with_free_memory(folder, size):
    """The words that run a command in a mount namespace of its own, where the kernel seems to have that much."""
    (folder / "meminfo").write_text(f"MemTotal: {2**30} kB\nMemAvailable: {size >> 10} kB\n")
    words = ["unshare", "--mount", "sh", "-c", 'mount --bind meminfo /proc/meminfo && exec "$@"', "sh"]
    if subprocess.run([*words, "true"], cwd=folder, capture_output=True, check=False).returncode != 0:
        pytest.skip("no rights to make a mount namespace")
    return words


@pytest.mark.parametrize("transport", ["shm", pytest.param("tls", marks=pytest.mark.full)])
def test_a_model_that_barely_fits_is_refused_with_a_size_that_suffices(start_server, stock, tmp_path, transport):
    """816 MiB of experts in three tensors. Only over a network does the worker need room for its half of one."""
    model = of_size(layers=1, width=16384, count=64)
    write_hollow_model(model, path := tmp_path / "hollow.gguf")

    def start(path, free):
        options = {"env": {"SYMFUSE_TRANSPORT": transport}, "under": with_free_memory(tmp_path, free)}
        return start_server("--model", path, "--ctx-size", 256, "--no-warmup", pes=2, **options)

    def peak(server):
        """The peak of a PE that reads the file would count its pages, which the system can drop."""
        (worker,) = server.wait_until_ready().find_workers().workers
        size = memory_of(server.process.pid, "RssAnon") + memory_of(
            worker, "VmHWM" if transport == "tls" else "RssAnon"
        )
        assert start_up_lines(server.output())
        server.stop()
        return size

    spare = 60 << 20 if transport == "tls" else 10 << 20  # That half is counted once the tensors' sizes are known.
    refused = start(path, size_of(model, model.shapes()) + spare)
    assert refused.wait_for_end(20) != 0
    (needed,) = re.findall(r"out of memory: the weights need (\d+) MiB on this host", refused.output())
    needed = int(needed) << 20
    assert 0.9 * needed < peak(start(path, needed)) - peak(start(stock.path(QWEN3MOE), needed)) < needed
