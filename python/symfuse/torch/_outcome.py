"""How a collective in the background ends, and who hears of it."""

import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from symfuse._errors import ClosedError, TimeoutError


class Outcome:
    """The queue fills it in, and the call's `Work` reads it."""

    def __init__(self, name: str, owner: int, abort: Callable[[str], None]) -> None:
        """`owner` is the process of the group, and `abort` fails the group."""
        self._name, self._owner, self._abort = name, owner, abort
        self._check_process()
        self.tensors: Sequence[Tensor] = []
        self.error: Exception | None = None
        self.has_ended = False
        self.is_heard = False  # Whether the program has asked how it ended.
        self._is_dropped = False
        self._lock = threading.Lock()  # It orders the making of the future and the end.
        self._promise: Any = None
        self._future: Any = None
        self._resolver: int | None = None  # The thread that runs the future's callbacks.
        self._resolved = threading.Event()

    def end(self) -> bool:
        """Returns whether there is a future, which may have callbacks."""
        with self._lock:
            self.has_ended = True
        self._report_if_unheard()
        return self._promise is not None

    def resolve_future(self) -> None:
        """Follows `end`. As with gloo, a wait returns only after the callbacks."""
        self._resolver = threading.get_ident()
        if self._promise is not None:
            self._promise.set_result(self.error or list(self.tensors))
        self._resolved.set()

    def future(self) -> Any:
        self.is_heard = True
        with self._lock:
            if self._future is None:
                promise = torch.futures.Future()
                self._future = promise.then(_value_or_raise)
                if self.has_ended:
                    promise.set_result(self.error or list(self.tensors))
                else:
                    self._promise = promise
        return self._future

    def wait(self, seconds: float | None) -> None:
        if not self.has_ended:
            self._check_process()
        try:
            in_time = self._resolver == threading.get_ident() or self._resolved.wait(seconds)
        except BaseException:
            # The caller of a blocking call has no handle, and its tensors would change later.
            self._abort(f"{self._name}: interrupted")
            raise
        if not in_time:
            raise TimeoutError(f"{self._name}: timed out after {seconds:g} s")
        self.is_heard = True
        if self.error is not None:
            raise self.error

    def drop(self) -> None:
        """The `Work` is gone. The garbage collector may call this in any thread, so it takes no lock."""
        self._is_dropped = True
        self._report_if_unheard()

    def _report_if_unheard(self) -> None:
        if self.error is not None and self._is_dropped and not self.is_heard:
            self._abort(f"nobody waited for a call that failed: {self.error}")

    def _check_process(self) -> None:
        if os.getpid() != self._owner:
            raise ClosedError("the process group belongs to the parent of this process")


def _value_or_raise(promise: Any) -> Any:
    """Raising in a callback fails a future for C++ too, where DDP waits. In PyTorch 2.11, `set_exception` does not."""
    if isinstance(value := promise.value(), Exception):
        raise value
    return value
