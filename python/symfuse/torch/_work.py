"""The handles that the backend's calls return."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from symfuse.torch._untraced import untraced


@untraced
class Finished(dist.Work):  # type: ignore[misc]
    """A collective, which is complete when its call returns."""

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
        return _resolved(0)  # WorkResult.SUCCESS, as native backends give it.


def _resolved(value: object) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future
