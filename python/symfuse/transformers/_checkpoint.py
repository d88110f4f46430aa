"""Reads parts of a safetensors checkpoint.

The safetensors library validates each file. Its own reader keeps the file mapped, and mapped pages count as the
process's memory beside the copies that are made of them, so tensors are read here.
"""

import json
import os
import random
import zlib
from collections.abc import Set
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Self

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from symfuse._errors import bad_argument

_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U64": torch.uint64,
    "U32": torch.uint32,
    "U16": torch.uint16,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
# The sample of one matrix. It meets any run of an eighth of the bytes.
_PIECES, _PIECE_BYTES = 16, 32


@dataclass(frozen=True)
class Stored:
    """A tensor in a file, or a view of one. It is indexed and transposed as a tensor is, and nothing is read."""

    name: str
    path: str
    offset: int
    layout: Tensor
    """On the meta device."""
    file_shape: list[int]
    """Of the whole tensor, for messages."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def mT(self) -> Self:
        return replace(self, layout=self.layout.mT)

    def __getitem__(self, index: Any) -> Self:
        return replace(self, layout=self.layout[index])

    def read(self) -> Tensor:
        layout, size = self.layout, self.dtype.itemsize
        out = torch.empty_like(layout, device="cpu")  # A transposed tensor stays so.
        if not layout.numel():
            return out
        start = self.offset + layout.storage_offset() * size
        span = 1 + sum((length - 1) * stride for length, stride in zip(layout.shape, layout.stride(), strict=True))
        if span > layout.numel():  # A mapping touches only the pages that hold the view, and goes with this call.
            pages = torch.from_numpy(np.memmap(self.path, np.uint8, "c", start, span * size))
            return out.copy_(pages.view(self.dtype).as_strided(layout.shape, layout.stride()))
        with open(self.path, "rb", buffering=0) as file:
            rest = memoryview(out.as_strided((span,), (1,)).view(torch.uint8).numpy())
            while rest:
                if (count := os.preadv(file.fileno(), [rest], start)) == 0:
                    raise bad_argument(f"{self.path} was cut short while {self.name} was being read")
                rest, start = rest[count:], start + count
        return out


class Checkpoint:
    """A folder's or a hub's checkpoint. A shard is downloaded only when a tensor of it is asked for."""

    def __init__(self, source: str, hub_options: dict[str, Any]) -> None:
        self._source = source
        self._hub_options = hub_options
        self._files: dict[str, str] = {}  # By tensor.
        self._headers: dict[str, tuple[str, int, dict[str, Any]]] = {}  # By file: its path, and where its data begin.

    def settings(self, file: str) -> dict[str, Any] | None:
        """One of the JSON files, if it is there."""
        if (path := self._fetch(file)) is None:
            return None
        try:
            with open(path, "rb") as text:
                return dict(json.load(text))
        except (ValueError, TypeError) as error:
            raise bad_argument(f"{path} is not a JSON object; is its download complete? ({error})") from None

    def open(self, named: str | None) -> list[str]:
        """Returns the tensors' names. `named` is the file that the configuration asks for, if it does."""
        if named and (PurePath(named).is_absolute() or ".." in PurePath(named).parts):
            raise bad_argument(f"transformers_weights is {named!r}, expected a file inside {self._source}")
        for file in [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]:
            if file.endswith(".json") and (index := self.settings(file)) is not None:
                self._add_shards(file, index)
            elif not file.endswith(".json") and self._fetch(file):
                self._files = dict.fromkeys(self._header(file)[2], file)
            else:
                continue
            return list(self._files)
        if named:
            raise bad_argument(f"{self._source} lacks {named}, which its configuration names")
        raise bad_argument(f"{self._source} has neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME}")

    def find(self, name: str) -> Stored:
        path, start, entries = self._header(self._files[name])
        if (entry := entries.get(name)) is None:
            raise bad_argument(f"{path} lacks {name}, which the index places there")
        if (dtype := _TYPES.get(entry["dtype"])) is None:
            raise bad_argument(f"{name} in {path} is {entry['dtype']}, which symfuse cannot read")
        layout = torch.empty(entry["shape"], dtype=dtype, device="meta")
        return Stored(name, path, start + entry["data_offsets"][0], layout, entry["shape"])

    def samples(self, names: Set[str]) -> dict[str, str]:
        """A checksum of pieces from all through each of these tensors, as far as they are in the files at hand."""
        sums = {}
        for path, start, entries in self._headers.values():
            with open(path, "rb", buffering=0) as file:
                for name, entry in entries.items():
                    if name in names:
                        total = zlib.crc32(_sample(file.fileno(), start, name, entry))
                        sums[name] = f"{entry['dtype']} {entry['shape']} with checksum {total:08x}"
        return sums

    def _add_shards(self, file: str, index: dict[str, Any]) -> None:
        """As in Transformers, a shard's own header outranks the index."""
        files = index.get("weight_map")
        if not isinstance(files, dict) or not all(isinstance(shard, str) for shard in files.values()):
            raise bad_argument(f"{file} of {self._source} has no weight_map from tensors to files")
        at_hand = {shard for shard in set(files.values()) if self._fetch(shard, local_files_only=True)}
        self._files = {name: shard for name, shard in files.items() if shard not in at_hand}
        for shard in sorted(at_hand):
            self._files |= dict.fromkeys(self._header(shard)[2], shard)

    def _fetch(self, file: str, local_files_only: bool = False) -> str | None:
        options = self._hub_options | ({"local_files_only": True, "force_download": False} if local_files_only else {})
        path: str | None = cached_file(
            self._source,
            file,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=not options.get("local_files_only"),
            **options,
        )
        return path

    def _header(self, file: str) -> tuple[str, int, dict[str, Any]]:
        if file not in self._headers:
            if (path := self._fetch(file)) is None:
                raise bad_argument(f"{self._source} lacks {file}, which its index names")
            self._headers[file] = path, *_read_header(path)
        return self._headers[file]


def _sample(file: int, start: int, name: str, entry: dict[str, Any]) -> bytes:
    """Cuts each matrix into equal parts, and takes a piece of each. Even steps would keep meeting the same columns."""
    first, end = (start + offset for offset in entry["data_offsets"])
    count = _PIECES * (entry["shape"][0] if len(entry["shape"]) > 2 else 1)  # A stack has a matrix for each expert.
    if end - first <= count * _PIECE_BYTES:
        return os.pread(file, end - first, first)
    part, draw = (end - first) // count, random.Random(name).random
    places = [first + index * part + int(draw() * (part - _PIECE_BYTES)) for index in range(count)]
    for place in places:  # The disk fetches them side by side, and reads no further ahead.
        os.posix_fadvise(file, place, _PIECE_BYTES, os.POSIX_FADV_WILLNEED)
    return b"".join(os.pread(file, _PIECE_BYTES, place) for place in places)


def _read_header(path: str) -> tuple[int, dict[str, Any]]:
    try:
        with safe_open(path, "numpy"), open(path, "rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(length))
    except SafetensorError as error:
        raise bad_argument(f"{path} is not a safetensors file, or ends in the middle of one: {error}") from None
    entries.pop("__metadata__", None)
    return 8 + length, entries
