"""Runs a function on PEs that are new processes, under the program's own launcher.

The task and the outcomes travel in anonymous files, so that nothing stays behind however the job ends.
"""

import contextlib
import ctypes
import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from symfuse import _core
from symfuse._arrays import integer, reject
from symfuse._errors import AbortedError, Error, PeerLostError
from symfuse._init import init

Result = TypeVar("Result")

# A PE takes the caller's search path before it imports anything, this package included.
_START = "import sys; sys.path[:] = sys.argv[2:]; from symfuse._spawn import run_pe; run_pe(int(sys.argv[1]))"


def spawn(fn: Callable[..., Result], *, pes: int, args: Sequence[Any] = (), **options: Any) -> list[Result]:
    """Calls `fn(world, *args)` on `pes` new processes, and returns their results in PE order.

    `fn` may be a closure, or come from a notebook. A script needs no `__main__` guard, since PEs do not run it again.
    If a PE raises an exception or dies, the job ends, and the first cause is raised here. Further options go to `init`.
    """
    import cloudpickle

    if not callable(fn):
        reject("fn", fn, "a function")
    if not 1 <= integer("pes", pes) <= _core.max_pes:
        reject("pes", pes, f"1 to {_core.max_pes}")
    with contextlib.ExitStack() as stack:
        lifeline, held = os.pipe()
        task, *outcomes = [_anonymous_file() for _ in range(1 + pes)]
        for descriptor in (lifeline, held, task, *outcomes):
            stack.callback(os.close, descriptor)
        _write(task, pickle.dumps((lifeline, outcomes, sys.argv, cloudpickle.dumps((fn, tuple(args), options)))))

        program = Path(__file__).parent / "bin" / "symfuse"
        words = [str(program), "run", "-n", str(pes), sys.executable, "-c", _START, str(task), *map(str, sys.path)]
        sys.stdout.flush()
        stack.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        _core.undo_openmp_binding()
        status = subprocess.run(words, pass_fds=(lifeline, task, *outcomes), check=False).returncode
        return _results([_read(outcome) for outcome in outcomes], status)


def run_pe(task: int) -> None:
    import cloudpickle

    lifeline, outcomes, sys.argv, call = pickle.loads(_read(task))
    pe = int(os.environ["SYMFUSE_PE"])
    threading.Thread(target=_die_with_caller, args=(lifeline,), daemon=True).start()
    try:
        fn, args, options = pickle.loads(call)
        with init(**options) as world:
            _write(outcomes[pe], cloudpickle.dumps((fn(world, *args), None)))
    except BaseException as error:
        note = f"Raised on PE {pe}:\n{traceback.format_exc()}"
        try:
            error.add_note(note)
            pickle.loads(outcome := cloudpickle.dumps((None, error)))
        except Exception:
            outcome = pickle.dumps((None, RuntimeError(note)))
        _write(outcomes[pe], outcome)
        sys.exit(1)


def _die_with_caller(lifeline: int) -> None:
    os.read(lifeline, 1)
    os._exit(1)


def _results(outcomes: list[bytes], status: int) -> list[Any]:
    known = {}
    for pe, outcome in enumerate(outcomes):
        with contextlib.suppress(EOFError, pickle.UnpicklingError):  # The PE died before it had written it all.
            known[pe] = pickle.loads(outcome)
    errors = [error for _, error in known.values() if error is not None]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, PeerLostError | AbortedError))
    if silent := [pe for pe in range(len(outcomes)) if pe not in known]:
        raise PeerLostError(f"spawn: PE {silent[0]} died (the job's exit status is {status})", silent[0])
    if status != 0:
        raise Error(f"spawn: the job's exit status is {status}")
    return [result for result, _ in known.values()]


def _anonymous_file() -> int:
    """A Python that was built for an old C library, as conda's is, has no `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := int(ctypes.CDLL(None, use_errno=True).memfd_create(b"symfuse-spawn", close_on_exec))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _write(descriptor: int, data: bytes) -> None:
    with open(f"/proc/self/fd/{descriptor}", "wb") as file:  # Opened anew, for an offset of its own.
        file.write(data)


def _read(descriptor: int) -> bytes:
    return Path(f"/proc/self/fd/{descriptor}").read_bytes()
