"""Matrices in each writer's layout, from which any run of rows can be read as a `symfuse.Weight`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse._weight import Weight
from symfuse.transformers._checkpoint import Stored
from symfuse.transformers._schemes import Scheme

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)
_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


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


@dataclass(frozen=True)
class Quantized(Matrix):
    """`codes` and `scales` have the outputs first. The subclasses are the containers."""

    name: str
    scheme: Scheme
    codes: Stored
    scales: Stored
    zero_points: Stored | None = None
    group_index: Stored | None = None
    factor: Stored | None = None
    divisor: Stored | None = None

    @property
    def mT(self) -> Self:
        raise bad_argument(
            f"{self.name} is {self.codes.dtype} in [inputs, outputs], which symfuse reads only for FP8 and FP4"
        )

    def expert(self, index: int) -> Self:
        """A part with one value belongs to all experts."""
        parts = {role: part for role, part in vars(self).items() if isinstance(part, Stored)}
        experts = self.shape[0]
        for part in parts.values():
            if part.shape[:1] not in ((), (1,), (experts,)):
                raise bad_argument(f"{part.name} has shape {list(part.shape)}, expected {experts} experts in front")
        own: dict[str, Any] = {role: part[index % part.shape[0]] for role, part in parts.items() if part.shape}
        return replace(self, **own)

    def _groups(self, rows: range) -> tuple[Tensor, int]:
        """The scales, with a row for each of `rows`, and the inputs that share one."""
        scales = self.scales[(..., *[None] * (2 - len(self.scales.shape)))]
        outputs, inputs = self._block(scales.shape)
        if outputs == 1:
            return scales[as_slice(rows)].read(), inputs
        first = rows.start // outputs
        touched = scales[first : -(-rows.stop // outputs)].read()
        blocks = torch.tensor(rows, dtype=torch.int64) // outputs - first
        return (touched.view(torch.uint8) if touched.dtype in _E8M0 else touched)[blocks], inputs

    def _block(self, grid: tuple[int, ...]) -> tuple[int, int]:
        """The outputs and inputs that share a scale. Division cannot tell, since the last block may be partial."""
        outputs, inputs = self.shape
        known = {*self.scheme.blocks, (1, inputs), (outputs, inputs)}
        known |= {(1, 32)} if self.scales.dtype in _E8M0 else set()
        fits = {(min(a, outputs), min(b, inputs)) for a, b in known if (-(-outputs // a), -(-inputs // b)) == grid}
        if len(fits) != 1:
            raise bad_argument(
                f"{self.scales.name} has shape {list(self.scales.shape)}, which fits {len(fits) or 'none'} of the "
                f"configuration's groups {sorted(self.scheme.blocks)} for a matrix of {[outputs, inputs]}"
            )
        return fits.pop()

    def _order(self) -> Tensor | None:
        return None if self.group_index is None else self.group_index.read()


class Fp8(Quantized):
    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def mT(self) -> Self:
        """Scales with fewer axes belong to the outputs, or to whole matrices."""
        is_grid = len(self.scales.shape) == len(self.shape)
        return replace(self, codes=self.codes.mT, scales=self.scales.mT if is_grid else self.scales)

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        scales, group = self._groups(rows)
        return Weight(self.codes[as_slice(rows)].read(), format="fp8", scales=scales, group_size=group)


class Fp4(Quantized):
    """MXFP4 and NVFP4, two codes to a byte. gpt-oss gives the 16 bytes of each scale an axis of their own."""

    @property
    def shape(self) -> tuple[int, ...]:
        *front, length = self.codes.shape
        in_blocks = len(front) == len(self.scales.shape)
        return (*front[:-1], 2 * length * front[-1]) if in_blocks else (*front, 2 * length)

    @property
    def mT(self) -> Self:
        """ModelOpt transposes Llama 4's bytes, each of which still holds two inputs."""
        return replace(self, codes=self.codes.mT, scales=self.scales.mT)

    def for_role(self, role: str) -> Self:
        if self.factor is None or self.factor.shape != (2,) or role == "down":
            return self
        return replace(self, factor=self.factor[int(role == "up")])

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        codes, scales = self.codes[as_slice(rows)].read().flatten(1), self.scales[as_slice(rows)].read()
        if self.scales.dtype in _E8M0:
            return Weight(codes, format="mxfp4", scales=scales)
        if self.scales.dtype in _FLOATS:  # DeepSeek-V4's scales, widened: they are still powers of two.
            narrow = scales.to(torch.float8_e8m0fnu)
            if not narrow.float().equal(scales.float()):
                raise bad_argument(f"{self.scales.name} is {scales.dtype}, and not all powers of two")
            return Weight(codes, format="mxfp4", scales=narrow)
        if (whole := self.factor or self.divisor) is None:
            raise bad_argument(f"{self.name} is NVFP4, and has neither weight_scale_2 nor weight_global_scale")
        if whole.layout.numel() != 1:
            raise bad_argument(f"{whole.name} has {whole.layout.numel()} values for one matrix, expected 1")
        factor = whole.read().float().reshape(())
        return Weight(codes, format="nvfp4", scales=scales, global_scale=factor if self.factor else 1 / factor)


class SignedIntegers(Quantized):
    """compressed-tensors' "int-quantized"."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        scales, group = self._groups(rows)
        zeros = self.zero_points and replace(self, scales=self.zero_points)._groups(rows)[0]
        codes = self.codes[as_slice(rows)].read()
        return Weight(
            codes, format="int8_groups", scales=scales, group_size=group, zero_points=zeros, group_index=self._order()
        )


@dataclass(frozen=True)
class PackedIntegers(Quantized):
    """compressed-tensors' "pack-quantized": words of codes along the inputs, and of zero points along the outputs."""

    inputs: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def bits(self) -> int:
        return 4 if self.codes.shape[-1] == -(-self.inputs // 8) else 8

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        scales, group = self._groups(rows)
        return Weight(
            self._codes(rows),
            format="int4" if self.bits == 4 else "int8_groups",
            scales=scales,
            group_size=group,
            zero_points=self._zeros(rows),
            group_index=self._order(),
            inputs=self.inputs,
        )

    def _codes(self, rows: range) -> Tensor:
        return self.codes[as_slice(rows)].read()

    def _zeros(self, rows: range) -> Tensor | None:
        if self.zero_points is None:
            return None
        if self.zero_points.dtype == torch.int8:  # One for the whole tensor is not packed.
            return replace(self, scales=self.zero_points)._groups(rows)[0].int() + (1 << self.bits - 1)
        return _fields(self.zero_points, rows, self.bits)


class Gptq(PackedIntegers):
    """Its tensors are the transposes of those."""

    def _zeros(self, rows: range) -> Tensor | None:
        if self.zero_points is None:
            return None
        # GPTQModel adds to whole words, so a zero point of 0 borrows from its neighbour as the file is written.
        ones = (0x11111111 if self.bits == 4 else 0x01010101) * self.scheme.zeros_are_one_less
        zeros = _fields(self.zero_points, rows, self.bits, ones)
        return None if False not in self.scheme.symmetric and (zeros == 1 << self.bits - 1).all() else zeros

    def _order(self) -> Tensor | None:
        if (order := super()._order()) is None or self.scheme.act_order:
            return order
        return None if order.equal(torch.arange(self.inputs).to(order) // self._block(self.scales.shape)[1]) else order


class Awq(PackedIntegers):
    """Codes and zero points are packed along the outputs, the even ones of each eight first."""

    _PLACES = (0, 4, 1, 5, 2, 6, 3, 7)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], 8 * self.codes.shape[-2], self.inputs)

    @property
    def bits(self) -> int:
        return 4

    def _codes(self, rows: range) -> Tensor:
        codes = torch.nn.functional.pad(_fields(self.codes, rows, 4, places=self._PLACES), (0, self.inputs % 2))
        return codes[:, ::2] | codes[:, 1::2] << 4

    def _zeros(self, rows: range) -> Tensor | None:
        return self.zero_points and _fields(self.zero_points, rows, 4, places=self._PLACES)


def _fields(words: Stored, rows: range, bits: int, plus: int = 0, places: tuple[int, ...] = ()) -> Tensor:
    """`rows` of a matrix of unsigned fields, whose int32 `words` each hold a column of several rows."""
    each = 32 // bits
    first = rows.start // each
    touched = words[first : -(-rows.stop // each)].read() + plus
    fields = [(touched >> bits * place & (1 << bits) - 1).to(torch.uint8) for place in places or range(each)]
    return torch.stack(fields, 1).flatten(0, 1)[rows.start - first * each :: rows.step][: len(rows)]


def quantized(name: str, scheme: Scheme, parts: dict[str, Stored]) -> Quantized:
    """The matrix whose tensors are `parts`, by the names of `Quantized`'s fields, and "shape"."""
    shape = parts.pop("shape", None)
    codes = parts["codes"]
    for role, words, is_needed in [
        ("scales", "scales", True),
        ("zero_points", "qzeros", scheme.method == "gptq"),
        ("zero_points", "zero points", True not in scheme.symmetric),
        ("group_index", "g_idx", scheme.act_order),
    ]:
        if is_needed and role not in parts:
            raise bad_argument(f"the checkpoint has {codes.name}, but no {words} for it")
    fields: dict[str, Any] = {"name": name, "scheme": scheme, **parts}
    if codes.dtype == torch.float8_e4m3fn:
        return Fp8(**fields)
    if codes.dtype == torch.int8 and scheme.method == "compressed-tensors":
        return SignedIntegers(**fields)
    if codes.dtype in (torch.uint8, torch.int8):
        return Fp4(**fields)
    if codes.dtype == torch.int32 and shape is not None:
        return PackedIntegers(**fields, inputs=int(shape.read().flatten()[-1]))
    if codes.dtype == torch.int32 and scheme.method in ("gptq", "awq"):
        fields |= {role: part.mT for role, part in parts.items() if role != "group_index"}
        if scheme.method == "awq":
            return Awq(**fields, inputs=codes.shape[-2])
        return Gptq(**fields, inputs=_gptq_inputs(parts))
    raise bad_argument(f"{codes.name} is {codes.dtype} and has scales, which is no format of {scheme.method}")


def _gptq_inputs(parts: dict[str, Stored]) -> int:
    if "group_index" in parts:
        return parts["group_index"].shape[-1]
    return parts["codes"].shape[-2] * (parts["scales"].shape[-1] // parts["zero_points"].shape[-1])
