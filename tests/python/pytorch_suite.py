"""Runs the tests that PyTorch's `distributed_test` has for gloo on another backend, and writes how each one ended.

python -m tests.python.pytorch_suite BACKEND REPORT.json [TEST...]

It needs a process of its own, since importing those tests changes PyTorch's global state.
"""

import contextlib
import importlib
import json
import multiprocessing
import multiprocessing.connection
import os
import re
import sys
import tempfile
import traceback
import unittest
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

import symfuse.torch  # noqa: F401

RANKS = 3
PATIENCE = 120
PASSED, REWORDED, SKIPPED = "passed", "passed but for an error's wording", "skipped"


class InPlaceOfGloo(str):
    """A backend's name that takes the tests' branches for gloo."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (str(self), "gloo")

    def __ne__(self, other):
        return not self == other


class AnyWording:
    """An expected error needs its type. Other words than gloo's are noted, and the test goes on."""

    outcome = PASSED

    @contextlib.contextmanager
    def _expect(self, kind, pattern):
        with self.assertRaises(kind) as caught:
            yield caught
        if not re.search(pattern, str(caught.exception)):
            self.outcome = REWORDED

    def assertRaisesRegex(self, kind, pattern, *call):
        return super().assertRaisesRegex(kind, pattern, *call) if call else self._expect(kind, pattern)


def load(backend):
    """The module picks its tests by the backend's name as it is imported, and reads the name again as they run."""
    os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1")
    os.environ["INIT_METHOD"] = "file://"
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")
    os.environ["BACKEND"], suite.BACKEND = backend, InPlaceOfGloo(backend)
    return suite


def run_rank(suite, case, rank, pipe):
    case.rank = rank
    try:
        dist.init_process_group(
            suite.BACKEND, case.init_method, timedelta(seconds=PATIENCE / 2), world_size=RANKS, rank=rank
        )
        case._barrier()
        getattr(case, case._testMethodName)()
        case._barrier(timeout=PATIENCE)
        pipe.send(case.outcome)
    except unittest.SkipTest:
        pipe.send(SKIPPED)
    except SystemExit as exit:
        is_skip = exit.code in (skip.exit_code for skip in suite.TEST_SKIPS.values())
        pipe.send(SKIPPED if is_skip else f"rank {rank} exited with {exit.code}")
    except BaseException:
        pipe.send(f"rank {rank}: {traceback.format_exc()}")


def outcome_of(pipes):
    """The first failure or skip of any rank settles it, since the others would wait for that rank."""
    outcomes = []
    while pipes:
        if not (ready := multiprocessing.connection.wait(pipes, PATIENCE)):
            return "a rank hangs"
        pipes.remove(ready[0])
        try:
            outcomes.append(ready[0].recv())
        except EOFError:
            return "a rank died"
        if outcomes[-1] not in (PASSED, REWORDED):
            return outcomes[-1]
    return REWORDED if REWORDED in outcomes else PASSED


def run(suite, case):
    if getattr(getattr(case, case._testMethodName), "__unittest_skip__", False):
        return SKIPPED
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder:
        for name in ("barrier", "test_dir"):
            Path(folder, name).mkdir()
        os.environ["TEMP_DIR"], suite.INIT_METHOD = folder, f"file://{folder}/second_store"
        case.file_name = f"{folder}/store"
        processes, pipes = [], []
        try:
            for rank in range(RANKS):
                ours, theirs = context.Pipe(duplex=False)
                processes.append(context.Process(target=run_rank, args=(suite, case, rank, theirs)))
                processes[-1].start()
                pipes.append(ours)
                theirs.close()
            return outcome_of(pipes)
        finally:
            for process in processes:
                process.kill()
                process.join()


def main(backend, report, *names):
    torch.set_num_threads(1)  # The ranks are forked, and OpenMP's threads would not come along.
    suite = load(backend)
    cases = type("Cases", (AnyWording, suite.TestDistBackend, suite.DistributedTest._DistTestBase), {})
    names = names or unittest.defaultTestLoader.getTestCaseNames(cases)
    Path(report).write_text(json.dumps({name: run(suite, cases(name)) for name in names}, indent=1))


if __name__ == "__main__":
    main(*sys.argv[1:])
