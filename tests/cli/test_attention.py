import numpy as np
import pytest


@pytest.mark.parametrize(
    "flags",
    [
        "--heads 8 --kv-heads 2 --key-size 80 --value-size 48 --key-type f32",
        "--heads 4 --kv-heads 4 --key-type q8_0 --value-type Q4_0 --window 700",
        "--heads 16 --kv-heads 1 --key-size 576 --value-size 512 --latent",
    ],
)
def test_the_result_is_checked_and_has_the_same_bits_on_any_number_of_pes(symfuse, tmp_path, flags):
    outputs = set()
    for pes in (1, 3):
        words = ["--pes", pes, "--queries", 9, "--context", 1300, "--repeat", 1, "--out", ".", *flags.split()]
        report = symfuse.json("attention", *words)
        assert report["verified"] is True
        assert 0 < report["error"] < 1e-3
        assert len(report["held_bytes"]) == pes
        outputs |= {(tmp_path / f"output_{pe}.bin").read_bytes() for pe in range(pes)}
    assert len(outputs) == 1
    assert np.frombuffer(outputs.pop(), np.float32).size == 9 * report["heads"] * report["value_size"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cuda", "--device cuda: attention runs only on CPUs"),
        ("--queries 9 --context 8", "--queries is 9"),
        ("--kv-heads 5", "not a multiple of --kv-heads 5"),
        ("--key-type q5_0", "'q5_0'"),
        ("--key-size 80 --key-type q8_0", "key_size is 80, and q8_0 needs a multiple of 32"),
    ],
)
def test_bad_flags_are_named(symfuse, flags, message):
    assert message in symfuse("attention", *flags.split(), status=2)[1]
