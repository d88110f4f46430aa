"""Quantized matrices in each writer's container, checked against the layouts that the configuration allows."""

import functools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from symfuse._errors import bad_argument
from symfuse._weight import Weight
from symfuse.transformers._checkpoint import Stored
from symfuse.transformers._matrices import FLOATS, Matrix, as_slice
from symfuse.transformers._schemes import Block, Layout, Scheme

_E8M0 = (torch.uint8, torch.float8_e8m0fnu)


def _parts(size: int, each: int) -> int:
    return -(-size // each)


def _grid(part: Stored) -> Stored:
    """With an axis for the outputs and one for the inputs, which a tensor's or a channel's scales may lack."""
    return part[(..., *[None] * (2 - len(part.shape)))]


def check_zero(part: Stored, because: str) -> None:
    """Some writers save a tensor of zeros where a matrix has no such part."""
    if part.read().flatten().view(torch.uint8).any():
        raise bad_argument(f"{part.name} is not all zero, though {because}")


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

    _SCALE_TYPES: ClassVar[tuple[torch.dtype, ...]] = FLOATS

    @property
    @abstractmethod
    def _kinds(self) -> tuple[str, ...]:
        """The `Layout.codes` that these tensors can hold."""

    @abstractmethod
    def _check_parts(self, layout: Layout) -> None:
        """Refuses a tensor that `layout` needs and that is missing or misshapen, and one that it has no use for."""

    @property
    def mT(self) -> Self:
        raise bad_argument(
            f"{self.name} is {self.codes.dtype} in [inputs, outputs], which symfuse reads only for FP8 and FP4"
        )

    def expert(self, index: int) -> Self:
        """A part with one value belongs to all experts."""
        parts = {role: part for role, part in vars(self).items() if isinstance(part, Stored) and part.shape}
        experts = self.shape[0]
        for part in parts.values():
            if part.shape[0] != experts and part.layout.numel() != 1:
                raise bad_argument(f"{part.name} has shape {part.file_shape}, expected {experts} experts in front")
        own: dict[str, Any] = {role: part[index % part.shape[0]] for role, part in parts.items()}
        return replace(self, **own)

    @functools.cached_property
    def _layout(self) -> Layout:
        """The one that the tensors fit. Names decide only among several, since a writer may have renamed modules."""
        if self.scales.dtype not in self._SCALE_TYPES:
            raise bad_argument(f"{self.scales.name} is {self.scales.dtype}, which cannot scale {self._kinds[0]} codes")
        layouts, grid = self.scheme.layouts, _grid(self.scales).shape
        fits = [each for each in layouts if each.codes in self._kinds and self._grid_of(each) == grid]
        if len(fits) > 1:
            module = self.name.removesuffix(".weight")
            named = [each for each in fits if any(pattern.match(module) for pattern in each.modules)]
            fits = named or [each for each in fits if not each.modules] or fits
        if (count := len({self._block_of(each) for each in fits})) != 1:
            raise bad_argument(
                f"{self.scales.name} has shape {self.scales.file_shape}, which fits {count or 'none'} of the "
                f"configuration's layouts ({', '.join(dict.fromkeys(map(str, layouts)))}) for a matrix of "
                f"{list(self.shape)} whose {self.codes.name} has {self._kinds[0]} codes"
            )
        layout = min(fits, key=lambda each: (each.act_order, each.symmetric == (self.zero_points is not None)))
        self._check_parts(layout)
        return layout

    def _block_of(self, layout: Layout) -> Block:
        outputs, inputs = (min(each or size, size) for each, size in zip(layout.block, self.shape, strict=True))
        return outputs, inputs

    def _grid_of(self, layout: Layout) -> tuple[int, ...]:
        """The last block may be partial."""
        return tuple(map(_parts, self.shape, self._block_of(layout)))

    @property
    def _group_size(self) -> int:
        return self._block_of(self._layout)[1]

    def _by_row(self, part: Stored, rows: range) -> Tensor:
        """A part that has a value for each block, with a row for each of `rows`."""
        outputs = self._block_of(self._layout)[0]
        if outputs == 1:
            return _grid(part)[as_slice(rows)].read()
        first = rows.start // outputs
        touched = _grid(part)[first : _parts(rows.stop, outputs)].read()
        blocks = torch.tensor(rows, dtype=torch.int64) // outputs - first
        return (touched.view(torch.uint8) if touched.dtype in _E8M0 else touched)[blocks]

    def _scales(self, rows: range) -> Tensor:
        return _finite(self.scales, self._by_row(self.scales, rows), self.scheme.scales_divide)

    def _refuse_any(self, layout: Layout, *parts: Stored | None) -> None:
        for part in filter(None, parts):
            raise bad_argument(f"the checkpoint has {part.name}, which {layout} has no use for")


def _finite(part: Stored, scales: Tensor, invert: bool = False) -> Tensor:
    """The `scales` that were read from `part`, or their reciprocals."""
    if invert:
        scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype in _E8M0 else scales).float().reciprocal()
    if scales.dtype.itemsize == 1:  # These have no infinity, and their NaN has every bit set but e4m3's sign.
        is_finite = (scales.view(torch.uint8) | (0 if scales.dtype in _E8M0 else 0x80)) != 0xFF
    else:
        is_finite = scales.isfinite()
    if not is_finite.all():
        raise bad_argument(f"{part.name} gives a scale that is not finite")
    return scales


class _SmallFloats(Quantized):
    @property
    def mT(self) -> Self:
        """Scales with fewer axes belong to the outputs, or to whole matrices.

        ModelOpt transposes Llama 4's FP4 as bytes, each of which still holds two inputs.
        """
        is_grid = len(self.scales.shape) == len(self.codes.shape)
        return replace(self, codes=self.codes.mT, scales=self.scales.mT if is_grid else self.scales)

    def _check_parts(self, layout: Layout) -> None:
        whole = self.factor or self.divisor
        if layout.codes != "nvfp4":
            self._refuse_any(layout, whole)
        elif whole is None:
            raise bad_argument(f"{self.name} is NVFP4, and has neither weight_scale_2 nor weight_global_scale")
        elif whole.layout.numel() != 1:
            raise bad_argument(f"{whole.name} has {whole.layout.numel()} values for one matrix, expected 1")
        else:
            _check_part(whole, whole.shape, *FLOATS)
        if self.factor and self.divisor:
            raise bad_argument(f"the checkpoint has both {self.factor.name} and {self.divisor.name} for one matrix")
        self._refuse_any(layout, self.group_index)
        if self.zero_points:
            check_zero(self.zero_points, f"{layout} has no zero points")


class Fp8(_SmallFloats):
    _SCALE_TYPES = (*FLOATS, *_E8M0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("fp8", "mxfp8") if self.scales.dtype in _E8M0 else ("fp8",)

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        scales = self._scales(rows)
        return Weight(self.codes[as_slice(rows)].read(), format="fp8", scales=scales, group_size=self._group_size)


class Fp4(_SmallFloats):
    """MXFP4 and NVFP4, two codes to a byte. gpt-oss gives the 16 bytes of each scale an axis of their own."""

    _SCALE_TYPES = (*FLOATS, *_E8M0, torch.float8_e4m3fn)

    @property
    def shape(self) -> tuple[int, ...]:
        *front, length = self.codes.shape
        in_blocks = len(front) == len(self.scales.shape) > 1
        return (*front[:-1], 2 * length * front[-1]) if in_blocks else (*front, 2 * length)

    @property
    def _kinds(self) -> tuple[str, ...]:
        return ("nvfp4",) if self.scales.dtype == torch.float8_e4m3fn else ("mxfp4",)

    def for_role(self, role: str) -> Self:
        if self.factor is None or self.factor.shape != (2,) or role == "down":
            return self
        return replace(self, factor=self.factor[int(role == "up")])

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        scales, codes = self._scales(rows), self.codes[as_slice(rows)].read().flatten(1)
        if whole := self.factor or self.divisor:
            factor = _finite(whole, whole.read().float().reshape(()), invert=whole is self.divisor)
            return Weight(codes, format="nvfp4", scales=scales, global_scale=factor)
        if scales.dtype in _E8M0:
            return Weight(codes, format="mxfp4", scales=scales)
        narrow = scales.to(torch.float8_e8m0fnu)  # DeepSeek-V4's scales, widened: they are still powers of two.
        if not narrow.float().equal(scales.float()):
            raise bad_argument(f"{self.scales.name} is {scales.dtype}, and not all powers of two")
        return Weight(codes, format="mxfp4", scales=narrow)


class _Integers(Quantized):
    @abstractmethod
    def _codes(self, rows: range) -> Tensor: ...

    @abstractmethod
    def _zeros(self, zero_points: Stored, rows: range) -> tuple[Tensor, int]:
        """Those of `rows`, and the value that they all have in a symmetric matrix."""

    @abstractmethod
    def _check_zero_points(self, zero_points: Stored, grid: tuple[int, ...]) -> None: ...

    @property
    def bits(self) -> int:
        return 8

    def _check_parts(self, layout: Layout) -> None:
        self._refuse_any(layout, self.factor, self.divisor)
        if self.zero_points:
            self._check_zero_points(self.zero_points, self._grid_of(layout))
        elif not layout.symmetric:
            raise bad_argument(f"the checkpoint has {self.codes.name}, but no zero points for it")
        if self.group_index:
            _check_part(self.group_index, self.shape[1:], torch.int32, torch.int64)
        elif layout.act_order:
            raise bad_argument(f"the checkpoint has {self.codes.name}, but no g_idx for it")

    def read(self, rows: range, dtype: torch.dtype) -> Weight:
        return Weight(
            scales=self._scales(rows),
            data=self._codes(rows),
            format="int4" if self.bits == 4 else "int8_groups",
            group_size=self._group_size,
            zero_points=self.zero_points and self._needed_zeros(self.zero_points, rows),
            group_index=self.group_index and self._needed_order(self.group_index),
            inputs=self.shape[1],
        )

    def _needed_zeros(self, zero_points: Stored, rows: range) -> Tensor | None:
        """They stay unless the whole checkpoint is symmetric, since a layer's experts need one format."""
        zeros, middle = self._zeros(zero_points, rows)
        if self._layout.symmetric and len(others := zeros[zeros != middle]):
            hint = "; is its checkpoint_format right?" * (self.scheme.method == "gptq")
            raise bad_argument(
                f"{zero_points.name} has a zero point of {int(others[0])}, and the configuration says that it is "
                f"symmetric, with {middle}{hint}"
            )
        return None if all(layout.symmetric for layout in self.scheme.layouts) else zeros

    def _needed_order(self, group_index: Stored) -> Tensor | None:
        order, size = group_index.read(), self._group_size
        in_runs = torch.arange(len(order)).to(order) // size
        if order.equal(in_runs):
            return order if any(layout.act_order for layout in self.scheme.layouts) else None
        if not order.sort().values.equal(in_runs):
            raise bad_argument(f"{group_index.name} does not put the {len(order)} inputs in groups of {size}")
        return order


def _check_part(part: Stored, shape: tuple[int, ...], *dtypes: torch.dtype) -> None:
    if part.dtype not in dtypes:
        raise bad_argument(f"{part.name} is {part.dtype}, expected {dtypes[0]}")
    if part.shape != shape:
        raise bad_argument(f"{part.name} has shape {part.file_shape}, which does not fit the matrix and its scales")


class SignedIntegers(_Integers):
    """compressed-tensors' "int-quantized", which gives a byte even to a code of 4 bits."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def _kinds(self) -> tuple[str, ...]:
        return "int8", "int4"

    def _codes(self, rows: range) -> Tensor:
        return self.codes[as_slice(rows)].read()

    def _check_zero_points(self, zero_points: Stored, grid: tuple[int, ...]) -> None:
        _check_part(_grid(zero_points), grid, torch.int8)

    def _zeros(self, zero_points: Stored, rows: range) -> tuple[Tensor, int]:
        return self._by_row(zero_points, rows), 0


@dataclass(frozen=True)
class PackedIntegers(_Integers):
    """compressed-tensors' "pack-quantized": words of codes along the inputs, and of zero points along the outputs."""

    inputs: int = 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.inputs)

    @property
    def bits(self) -> int:
        for bits in (4, 8):
            if self.codes.shape[-1] == _parts(self.inputs * bits, 32):
                return bits
        shape = self.codes.file_shape
        raise bad_argument(f"{self.codes.name} has shape {shape}, which is not {self.inputs} inputs of 4 or 8 bits")

    @property
    def _kinds(self) -> tuple[str, ...]:
        return (f"int{self.bits}",)

    def _codes(self, rows: range) -> Tensor:
        return self.codes[as_slice(rows)].read()

    def _check_zero_points(self, zero_points: Stored, grid: tuple[int, ...]) -> None:
        if zero_points.dtype == torch.int8:  # One for the whole tensor is not packed.
            _check_part(_grid(zero_points), grid, torch.int8)
        else:
            _check_part(zero_points, (_parts(self.shape[0] * self.bits, 32), grid[1]), torch.int32)

    def _zeros(self, zero_points: Stored, rows: range) -> tuple[Tensor, int]:
        middle = 1 << self.bits - 1
        if zero_points.dtype == torch.int8:
            return self._by_row(zero_points, rows).int() + middle, middle
        return self._unpacked(zero_points, rows), middle

    def _unpacked(self, words: Stored, rows: range) -> Tensor:
        return _fields(words, rows, self.bits)


class Gptq(PackedIntegers):
    """Its tensors are the transposes of those."""

    def _unpacked(self, words: Stored, rows: range) -> Tensor:
        # GPTQModel adds to whole words, so a zero point of 0 borrows from its neighbour as the file is written.
        ones = (0x11111111 if self.bits == 4 else 0x01010101) * self.scheme.zeros_are_one_less
        return _fields(words, rows, self.bits, ones)


class Awq(PackedIntegers):
    """Codes and zero points are packed along the outputs, the even ones of each eight first."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-2], 8 * self.codes.shape[-2], self.inputs)

    @property
    def bits(self) -> int:
        return 4

    def _codes(self, rows: range) -> Tensor:
        codes = torch.nn.functional.pad(self._unpacked(self.codes, rows), (0, self.inputs % 2))
        return codes[:, ::2] | codes[:, 1::2] << 4

    def _unpacked(self, words: Stored, rows: range) -> Tensor:
        return _fields(words, rows, 4, places=(0, 4, 1, 5, 2, 6, 3, 7))


def _fields(words: Stored, rows: range, bits: int, plus: int = 0, places: tuple[int, ...] = ()) -> Tensor:
    """`rows` of a matrix of unsigned fields, whose int32 `words` each hold a column of several rows."""
    each = 32 // bits
    first = rows.start // each
    touched = words[first : _parts(rows.stop, each)].read() + plus
    fields = [(touched >> bits * place & (1 << bits) - 1).to(torch.uint8) for place in places or range(each)]
    return torch.stack(fields, 1).flatten(0, 1)[rows.start - first * each :: rows.step][: len(rows)]


def quantized(name: str, scheme: Scheme, parts: dict[str, Stored]) -> Quantized:
    """The matrix whose tensors are `parts`, by the names of `Quantized`'s fields, and "shape"."""
    shape, codes = parts.pop("shape", None), parts["codes"]
    if "scales" not in parts:
        raise bad_argument(f"the checkpoint has {codes.name}, but no scales for it")
    if len(codes.shape) < 2 or 0 in codes.shape:
        raise bad_argument(f"{codes.name} has scales, and the shape {codes.file_shape}, which is no matrix's")
    sizes = shape.read().flatten().tolist() if shape else []
    matrix = _container(name, scheme, parts, sizes)
    if shape and sizes[-2:] != list(matrix.shape[-2:]):
        raise bad_argument(f"{shape.name} holds {sizes}, and {codes.name} has shape {codes.file_shape}")
    return matrix


def _container(name: str, scheme: Scheme, parts: dict[str, Stored], sizes: list[int]) -> Quantized:
    codes, scales = parts["codes"], parts["scales"]
    fields: dict[str, Any] = {"name": name, "scheme": scheme, **parts}
    if codes.dtype == torch.float8_e4m3fn:
        if len(scales.shape) == len(codes.shape) + 2 and scales.shape[-3::2] == (1, 1):
            fields["scales"] = scales[..., 0, :, 0]  # ModelOpt keeps the axes of a block.
        return Fp8(**fields)
    if codes.dtype == torch.int8 and scheme.method == "compressed-tensors":
        return SignedIntegers(**fields)
    if codes.dtype in (torch.uint8, torch.int8):
        return Fp4(**fields)
    if codes.dtype == torch.int32 and sizes:
        return PackedIntegers(**fields, inputs=int(sizes[-1]))
    if codes.dtype == torch.int32 and scheme.method in ("gptq", "awq"):
        fields |= {role: _grid(part).mT for role, part in parts.items() if role != "group_index"}
        if scheme.method == "awq":
            return Awq(**fields, inputs=codes.shape[-2])
        return Gptq(**fields, inputs=_gptq_inputs(parts))
    raise bad_argument(f"{codes.name} is {codes.dtype} and has scales, which is no format of {scheme.method}")


def _gptq_inputs(parts: dict[str, Stored]) -> int:
    """A word of `qzeros` holds as many outputs as one of `qweight` holds inputs. The last of those may be partial."""
    codes, order = parts["codes"], parts.get("group_index")
    if (zeros := parts.get("zero_points")) is None:
        raise bad_argument(f"the checkpoint has {codes.name}, but no qzeros for it")
    *_, words, outputs = codes.shape
    if order and order.shape and words in (_parts(order.shape[-1], each) for each in (8, 4)):
        return order.shape[-1]
    for each in (8, 4):
        if zeros.shape[-1:] == (_parts(outputs, each),):
            return words * each
    raise bad_argument(f"{zeros.name} has shape {zeros.file_shape}, which does not fit {outputs} outputs")
