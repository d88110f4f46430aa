"""The handles that the backend's calls return."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse._errors import Error
from symfuse.torch._messages import Message
from symfuse.torch._outcome import Outcome
from symfuse.torch._untraced import untraced

_SUCCESS, _TIMEOUT, _COMM_ERROR = range(3)  # PyTorch's `WorkResult`, as native backends give it.


@untraced
class Finished(dist.Work):  # type: ignore[misc]
    """A collective that has run in its caller's thread."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Tensor]:
        return list(self._tensors)

    def get_future(self) -> Any:
        return _resolved(self.result())

    def get_future_result(self) -> Any:
        return _resolved(_SUCCESS)


@untraced
class Queued(dist.Work):  # type: ignore[misc]
    """A collective that runs in the background, also if this is dropped."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self._outcome = outcome

    def __del__(self) -> None:
        self._outcome.drop()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` the call goes on, and may be waited for again."""
        self._outcome.wait(_seconds(timeout))
        return True

    def is_completed(self) -> bool:
        return self._outcome.has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        if not self._outcome.has_ended:
            return None
        self._outcome.is_heard = True
        return self._outcome.error

    def result(self) -> list[Tensor]:
        if not self._outcome.has_ended:
            raise Error("the collective has not ended; call wait() before result()")
        if error := self.exception():
            raise error
        return list(self._outcome.tensors)

    def get_future(self) -> Any:
        return self._outcome.future()

    def get_future_result(self) -> Any:
        outcome = self._outcome
        return outcome.future().then(lambda _: _work_result(outcome.error))


@untraced
class Transfer(dist.Work):  # type: ignore[misc]
    """A send or a receive. It goes on if this is dropped."""

    def __init__(self, message: Message, group: object) -> None:
        super().__init__()
        self._message = message
        self._group = group  # A group that nothing refers to closes, and drops its messages.

    def __del__(self) -> None:
        self._message.drop()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """After a `timeout` the transfer goes on, and may be waited for again."""
        self._message.wait(_seconds(timeout))
        return True

    def is_completed(self) -> bool:
        return self._message.poll() is not None or self._message.has_ended

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Error | None:
        if error := self._message.poll():
            self._message.is_heard = True
        return error

    def result(self) -> list[Tensor]:
        return [self._message.tensor]

    def source_rank(self) -> int:
        """-1 while a receive from any rank has not ended."""
        return -1 if self._message.peer is None else self._message.peer

    _source_rank = source_rank


def _seconds(timeout: timedelta | float | None) -> float | None:
    """None for no limit, for which PyTorch passes zero."""
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return seconds if seconds is not None and seconds > 0 else None


def _work_result(error: Exception | None) -> int:
    return _SUCCESS if error is None else _TIMEOUT if isinstance(error, TimeoutError) else _COMM_ERROR


def _resolved(value: object) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future
