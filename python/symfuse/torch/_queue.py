"""Running a group's collectives in the order of their calls, while the callers go on."""

import contextlib
import os
import threading
from collections import deque

import torch.distributed as dist

from symfuse.torch._call import Call
from symfuse.torch._messages import Messages
from symfuse.torch._outcome import Outcome
from symfuse.torch._work import Finished, Queued

# How many seconds a rank that is leaving waits for the next of its pending collectives to end.
_GRACE = 10


class CallQueue:
    """A blocking call runs in its caller's thread unless others are ahead of it. The rest run in the queue's threads.

    One of those at a time runs calls. A future's callbacks may wait for later calls, so before a thread runs callbacks,
    it leaves the queue to another.
    """

    def __init__(self, messages: Messages) -> None:
        self._messages = messages
        self._owner = os.getpid()
        self._turn = threading.RLock()  # Held by the thread that is in a collective.
        lock = threading.RLock()  # It guards all that follows.
        self._wanted = threading.Condition(lock)  # Idle threads wait here.
        self._advanced = threading.Condition(lock)  # `close` waits here.
        self._pending: deque[tuple[Call, Outcome]] = deque()  # A call stays until it has ended.
        self._is_running = False  # Whether a thread has taken the first of them.
        self._threads: list[threading.Thread] = []
        self._idle = 0
        self._closed = False

    def submit(self, call: Call) -> dist.Work:
        if self._closed or not (call.is_async or self._pending):
            with self._turn:
                result = call.run()
            self._messages.catch_up()
            return Finished(result)
        outcome = Outcome(call.name, self._owner, self._messages.abort)
        with self._wanted:
            if not self._pending:
                self._call_a_thread()
            self._pending.append((call, outcome))
        work = Queued(outcome)
        if not call.is_async:
            work.wait()
        return work

    def close(self, patient: bool) -> None:
        """Fails the group if calls are pending. If `patient`, it first lets them end, since slower ranks need them.

        It stops the threads, which must not be inside PyTorch or the library when the interpreter ends.
        """
        if self._closed or os.getpid() != self._owner:
            return
        try:
            if patient:
                self._drain()
        finally:
            with self._wanted:
                self._closed = True
                self._wanted.notify_all()
                if self._pending:
                    self._messages.abort(f"it left its process group with {self._pending[0][0].name} pending")
            for thread in self._other_threads():
                thread.join(_GRACE)

    def _drain(self) -> None:
        with self._advanced:
            while (self._pending or self._idle < len(self._other_threads())) and self._advanced.wait(_GRACE):
                pass

    def _other_threads(self) -> list[threading.Thread]:
        """A callback may be what closes the queue."""
        return [thread for thread in self._threads if thread is not threading.current_thread()]

    def _call_a_thread(self) -> None:
        if self._idle:
            self._wanted.notify()
        else:
            # Python would wait for any other kind of thread before it let `close` run.
            thread = threading.Thread(target=self._serve, name="symfuse collectives", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        while self._take_first():
            self._run_first().resolve_future()

    def _take_first(self) -> bool:
        """Waits for a call that no other thread runs. False once there will be none."""
        with self._wanted:
            self._idle += 1
            self._advanced.notify_all()
            while not (taken := bool(self._pending) and not self._is_running) and not self._closed:
                self._wanted.wait()
            self._idle -= 1
            self._is_running |= taken
            return taken

    def _run_first(self) -> Outcome:
        call, outcome = self._pending[0]
        try:
            with self._turn:
                outcome.tensors = call.run()
            self._messages.catch_up()
        except Exception as error:
            outcome.error = error
        with self._wanted:
            self._pending.popleft()
            self._is_running = False
            if outcome.end() and self._pending:
                with contextlib.suppress(RuntimeError):  # If no thread can start, this one goes on after the callbacks.
                    self._call_a_thread()
        return outcome
