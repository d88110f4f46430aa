"""Matrices in memory or in a file, from which any run of rows can be read as a `symfuse.Weight`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse._weight import Weight
from symfuse.transformers._checkpoint import Stored

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Matrix(ABC):
    """[outputs, inputs], or a stack of them with the experts in front."""

    name: str

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def mT(self) -> Self:
        """The same tensors, understood as [inputs, outputs]."""

    @abstractmethod
    def expert(self, index: int) -> Self: ...

    @abstractmethod
    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        """Floats come in `dtype`."""

    def for_role(self, role: str) -> Self:
        """An expert's joined matrix, as its "gate" or "up" rows are to be read."""
        return self

    def check(self, shape: tuple[int, ...]) -> Self:
        if self.shape != shape:
            raise bad_argument(f"{self.name} has shape {list(self.shape)}, and the model's is {list(shape)}")
        return self


@dataclass(frozen=True)
class Rows:
    """Some of a matrix's rows, such as the gate's in a joined projection."""

    matrix: Matrix
    rows: range

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        return cls(matrix, range(matrix.shape[-2]))

    def read(self, part: range, dtype: torch.dtype) -> Weight:
        return self.matrix.read(self.rows[as_slice(part)], dtype)


def as_slice(rows: range) -> slice:
    return slice(rows.start, rows.stop, rows.step)


@dataclass(frozen=True)
class Floats(Matrix):
    name: str
    values: Stored | Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    @property
    def mT(self) -> Self:
        return replace(self, values=self.values.mT)

    def expert(self, index: int) -> Self:
        return replace(self, values=self.values[index])

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        values = self.values[as_slice(rows)]
        return Weight((values.read() if isinstance(values, Stored) else values).to(dtype))
