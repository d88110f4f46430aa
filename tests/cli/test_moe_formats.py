import re

import numpy as np
import pytest

SMALL = ["moe", "-M", 9, "-K", 512, "--intermediate", 256, "--repeat", 1]
FLOAT_CODES = {"fp8", "mxfp8", "f8_e4m3", "f32", "f16", "bf16"}


def test_every_listed_format_is_verified_and_gives_outputs_of_the_order_of_one(symfuse, tmp_path):
    names = re.search("is none of: (.*) \\(", symfuse("moe", "--weights", "?", status=2)[1])[1].split(", ")
    assert {"int8", "q4_k", "int4", "nvfp4", *FLOAT_CODES} < set(names)
    for name in names:
        report = symfuse.json(*SMALL, "--weights", name, "--data-type", "fp32", "--quantize-activations", "--out", ".")
        assert (report["weights"], report["verified"]) == (name, True)
        assert report["activations"] == ("fp32" if name in FLOAT_CODES else "int8")
        assert 0.2 < np.fromfile(tmp_path / "output_0.bin", np.float32).std() < 5, name


@pytest.mark.parametrize("name", ["int4", "int8_groups", "fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("flags", ["--data-type fp16 --pes 3", "--quantize-activations --max-rows 20"])
def test_formats_with_scales_apart_take_any_width(symfuse, name, flags):
    assert symfuse.json(*SMALL, "-K", 301, "--intermediate", 77, "--weights", name, *flags.split())["verified"] is True


def test_the_report_names_the_format_and_tokens_are_bf16_by_default(symfuse):
    out, _ = symfuse(*SMALL, "--weights", "Q4_K", "--quantize-activations")
    assert "bf16, q4_k weights, int8 activations" in out
    assert "PASS" in out
    report = symfuse.json(*SMALL, "--weights", "q6_k")
    assert (report["data_type"], report["activations"], report["verified"]) == ("bf16", "bf16", True)


def test_the_check_tells_quantized_activations_from_floats(symfuse, tmp_path):
    words = [*SMALL, "-M", 64, "--pes", 1, "--weights", "q8_0", "--data-type", "fp32"]
    symfuse(*words, "--out", "a")
    out, _ = symfuse(*words, "--quantize-activations", "--out", "b")
    a, b = (np.fromfile(tmp_path / name / "output_0.bin", np.float32) for name in "ab")
    limit = float(re.search(r"limits (\S+),", out)[1])
    assert 4 * limit < np.linalg.norm(a - b) / np.linalg.norm(a) < 0.03


def test_int8_weights_are_those_of_the_int8_types(symfuse, tmp_path):
    symfuse(*SMALL, "--data-type", "int8-bf16", "--out", "a")
    symfuse(*SMALL, "--weights", "int8", "--data-type", "bf16", "--out", "b")
    assert (tmp_path / "a/output_1.bin").read_bytes() == (tmp_path / "b/output_1.bin").read_bytes()


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--weights q9_k", '"q9_k" is none of: int8, '),
        ("--weights q4_k -K 288", "-K is 288, but q4_k needs a multiple of 256"),
        ("--weights q8_0 --intermediate 48", "is 48, but q8_0 needs a multiple of 32"),
        ("--weights fp8 --data-type 3", "--data-type int8-bf16 has int8 weights, not fp8"),
        ("--weights q4_0 --data inputs", "cannot take those in inputs (--data)"),
        ("--weights mxfp4 --device cuda", "--weights mxfp4 runs on CPUs only"),
    ],
)
def test_bad_combinations_are_named(symfuse, flags, saying):
    symfuse.refuses(*SMALL, *flags.split(), saying=saying)
