import json
import re
import sys

import pytest

from .jobs import ROOT, command
from .pytorch_suite import PASSED, REWORDED

# Our refusal of sparse tensors, and that of PyTorch 2.11 to pass a monitored barrier to a backend of another name.
REFUSALS = re.compile("not a torch.sparse_coo one|monitored_barrier is only implemented for GLOO")


def outcomes(folder, backend, *names):
    report = folder / f"{backend}.json"
    command(sys.executable, "-m", "tests.python.pytorch_suite", backend, report, *names, cwd=ROOT, timeout=1200)
    return json.loads(report.read_text())


@pytest.mark.full
def test_pytorchs_own_tests_pass_as_on_gloo_except_with_sparse_tensors(tmp_path):
    ours = outcomes(tmp_path, "symfuse")
    others = {name: outcome for name, outcome in ours.items() if outcome not in (PASSED, REWORDED)}
    assert len(ours) - len(others) >= 80
    on_gloo = outcomes(tmp_path, "gloo", *others)
    behind = {name: outcome for name, outcome in others.items() if on_gloo[name] == PASSED}
    assert {name: outcome for name, outcome in behind.items() if not REFUSALS.search(outcome)} == {}
