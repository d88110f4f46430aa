import json

import numpy as np
import pytest
from raw import DTYPES, load, rounded

OPERATORS = ["matmul-reduce-scatter", "matmul-all-reduce", "all-gather-matmul"]
M, K, N = 7, 33, 17


def write_inputs(folder, operator, pes, kind, trans_a=0, trans_b=0):
    """Returns what the output file should hold."""
    random = np.random.default_rng(1)
    operands = {"a": [], "b": []}
    for pe in range(pes):
        for name, shape, transposed, scale_shape in [("a", (M, K), trans_a, (M, 1)), ("b", (K, N), trans_b, (1, N))]:
            scales = rounded(random.normal(size=scale_shape) / 100 if kind == "int8" else 1, "fp32")
            floats = random.normal(size=shape).astype(DTYPES.get(kind))
            values = random.integers(-128, 128, shape, np.int8) if kind == "int8" else floats
            (values.T if transposed else values).tofile(folder / f"pe_{pe}_{name}.bin")
            scales.tofile(folder / f"pe_{pe}_{name}_scales.bin")
            operands[name].append(values.astype(np.float64) * scales)
    if operator == "all-gather-matmul":
        return np.stack([np.concatenate(operands["a"]) @ b for b in operands["b"]])
    return sum(a @ b for a, b in zip(*operands.values(), strict=True))


@pytest.mark.parametrize("operator", OPERATORS)
@pytest.mark.parametrize(
    ("kind", "pes", "trans_a", "trans_b"), [("fp16", 3, 0, 0), ("bf16", 8, 1, 0), ("fp32", 1, 0, 1), ("int8", 2, 1, 1)]
)
def test_files_give_numpys_result(symfuse, tmp_path, operator, kind, pes, trans_a, trans_b):
    want = write_inputs(tmp_path, operator, pes, kind, trans_a, trans_b)
    words = (
        f"{operator} -M {M} -K {K} -N {N} --pes {pes} --type {kind} --trans-a {trans_a} --trans-b {trans_b} --data ."
    )
    assert symfuse.json(*words.split())["verified"] is True
    got = load(tmp_path / "aclshmem_output.bin", "fp16" if kind == "int8" else kind).reshape(want.shape)
    np.testing.assert_allclose(got, want, rtol={"bf16": 2**-8, "fp32": 0}.get(kind, 2**-11), atol=2e-5)

    want.astype(np.float32).tofile(tmp_path / "golden.bin")
    assert "golden" in symfuse(*words.split())[0]
    want.flat[-1] += 1
    want.astype(np.float32).tofile(tmp_path / "golden.bin")
    assert symfuse.json(*words.split(), status=1)["verified"] is False


@pytest.mark.parametrize(
    "text",
    [
        b"M,K,N\n1024,2,3\n4,5,6\n",
        b"\xef\xbb\xbfM;K;N\r\n1024;2;3\r\n\r\n4;5;6",
        b"name,M,K,N\na,1024,2,3\nb,4,5,6\nTotal,1028,7,9\n",
        b"M;K;N;note\n1024;2;3;total of two\n4;5;6\nGrand total:;7;9\n514;3,5;4,5;AVERAGE\n",
        b'Shapes, \xe9t\xe9 2026\n\n"n","name","m","k"\n3,"a, ""b""\nc","1,024",2\n6,d,4,5\n,,,\n',
        b"sep=;\rM;K;N\r1.024;2,0;3\r4;5;6\r",
        b"# sizes\n M  K N\n1024 2 3\nM K N\n4\t5 6\n",
        b"#,M,K,N\n1,1.024E+03,2.000000e+00,3\n#2,7,7,7\n3,4,5,6\n",
        b"1024, 2, 3.0,\n4,5,06\n",
        "M\tK\tN\r\n1\u00a0024\t2\t3\r\n4\t5\t6\r\n".encode("utf-16"),
    ],
)
def test_shapes_read_as_people_save_them(symfuse, tmp_path, text):
    (tmp_path / "shapes.csv").write_bytes(text)
    out, _ = symfuse("matmul-reduce-scatter", "0,1", "--shapes", "shapes.csv", "--json", "--repeat", 1)
    reports = [json.loads(line) for line in out.splitlines()]
    assert [[r[key] for key in ("M", "K", "N", "pes", "verified")] for r in reports] == [
        [1024, 2, 3, 2, True],
        [4, 5, 6, 2, True],
    ]


@pytest.mark.parametrize(
    ("text", "saying"),
    [
        ("M,K,N\n1,2,3\n\n4,x,6\n", 'line 4: K is "x"'),
        ("M,K,N\n1,2\n", 'line 2: N is ""'),
        ("M,K,N\n1,2.5,3\n", '"2.5"'),
        ("M,K,N\n#N/A,2,3\n4,5,6\n", '"#N/A"'),
        ("M,K,N\n###,2,3\n4,5,6\n", '"###"'),
        ("M,K,N\n-1,2,3\n", '"-1"'),
        ("M;K;N\n1.000;2;3\n", '"1.000"'),
        ("M,K,N\n1,792,768,1280\n", "4 values"),
        ("M,K,N\n", "no shapes"),
        ("M,K\n1,2\n", "no header"),
        ("", "no header"),
    ],
)
def test_doubtful_shapes_are_named(symfuse, tmp_path, text, saying):
    (tmp_path / "shapes.csv").write_text(text)
    symfuse.refuses("matmul-all-reduce", "--shapes", "shapes.csv", saying=saying)


def test_files_take_one_shape(symfuse, tmp_path):
    (tmp_path / "shapes.csv").write_text("M,K,N\n1,2,3\n4,5,6\n")
    symfuse.refuses(OPERATORS[0], "--shapes", "shapes.csv", "--data", ".", saying="has 2 shapes")
    symfuse.refuses(OPERATORS[0], "--shapes", "none.csv", saying="cannot read none.csv")
    symfuse.refuses(OPERATORS[0], "--data", ".", saying="pe_0_a.bin")
