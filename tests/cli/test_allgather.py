import json

import numpy as np
import pytest


@pytest.mark.parametrize("mode", ["put", "get"])
@pytest.mark.parametrize(("kind", "dtype"), [("int", "i4"), ("uint8", "u1"), ("int64", "i8"), ("fp32", "f4")])
def test_every_pe_ends_with_the_same_array(symfuse, tmp_path, mode, kind, dtype):
    report = symfuse.json("allgather", "--pes", 3, "--count", 70001, "--type", kind, "--mode", mode, "--out", ".")
    assert report["verified"] is True
    first, *others = (np.fromfile(tmp_path / f"output_{pe}.bin", dtype).reshape(3, 70001) for pe in range(3))
    assert all(np.array_equal(first, other) for other in others)
    assert (first[0] != first[1]).all()
    assert len(np.unique(first[2])) >= 256


def test_the_older_spelling_works_as_typed(symfuse, rendezvous):
    words = f"sdma -pes 2 -type int64 -ipport {rendezvous} -gnpus 8 -fpe 0 -fnpu 0"
    assert "16777216 int64 values" in symfuse(*words.split())[0]


def test_two_commands_form_one_job(symfuse, rendezvous):
    words = f"sdma -pes 4 -gnpus 2 --count 1000 -ipport {rendezvous} --json".split()
    commands = [symfuse.start(*words, "-fpe", first) for first in (2, 0)]
    reports = [json.loads(command.communicate()[0]) for command in commands]
    assert [(report["pes"], report["verified"]) for report in reports] == [(4, True)] * 2
