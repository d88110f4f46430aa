import numpy as np
import pytest
from raw import DTYPES, load

WORDS = ["topk", "--rows", 6, "--cols", 144, "--stride", 150, "-k", 20, "--data", "."]


@pytest.mark.parametrize(("kind", "label_count"), [("fp32", 144), ("fp16", 150), ("bf16", 144)])
def test_files_give_numpys_result(symfuse, tmp_path, kind, label_count):
    random = np.random.default_rng(1)
    scores = random.integers(-9, 9, (6, 150)).astype(np.float32)
    scores[:, 144:] = np.inf
    labels = random.permutation(label_count).astype(np.uint32)
    (tmp_path / "input").mkdir()
    scores.astype(DTYPES[kind]).tofile(tmp_path / "input/x1_gm.bin")
    labels.tofile(tmp_path / "input/x1_idx.bin")
    assert symfuse.json(*WORDS, "--type", kind)["verified"] is True

    order = np.argsort(-scores[:, :144], kind="stable")[:, :20]
    values = np.take_along_axis(scores, order, 1)
    assert np.array_equal(load(tmp_path / "output/output_z.bin", kind), values.ravel())
    assert np.array_equal(np.fromfile(tmp_path / "output/index_z.bin", np.uint32), labels[order].ravel())

    values.astype(DTYPES[kind]).tofile(tmp_path / "output/golden_d.bin")
    for golden, status in [(labels[order], 0), (labels[order[::-1]], 1)]:
        golden.tofile(tmp_path / "output/golden_i.bin")
        assert "golden" in symfuse(*WORDS, "--type", kind, status=status)[0]


def test_the_reference_shape_is_the_default(symfuse):
    report = symfuse.json("topk", "--repeat", 1)
    assert [report[key] for key in ("rows", "cols", "stride", "k", "pes", "verified")] == [
        4800,
        1024,
        1280,
        1000,
        1,
        True,
    ]


def test_impossible_shapes_are_named(symfuse):
    symfuse.refuses("topk", "--cols", 10, saying="-k is 1000, but a row has 10 values")
    symfuse.refuses("topk", "--stride", 10, saying="--stride is 10")
    symfuse.refuses("topk", "--pes", 2, saying="one PE, not 2")
    symfuse.refuses("topk", "--type", "int8", saying='"int8" is none of')
