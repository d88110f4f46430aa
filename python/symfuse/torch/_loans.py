"""Using a tensor while its owner goes on, and may resize it, give it another storage, or free its storage."""

import ctypes
import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.dlpack import to_dlpack

from symfuse import _core
from symfuse._arrays import check_plain
from symfuse._errors import InvalidArgumentError, bad_argument
from symfuse._versions import private_names_of
from symfuse.torch._tensors import dense

with private_names_of("torch"):
    from torch import _neg_view
    from torch._C import _from_dlpack


class Loan:
    """`alias` is the tensor as it is now, on a storage of its own that keeps the tensor's present memory alive."""

    __slots__ = ("_address", "_storage", "alias", "tensor")

    def __init__(self, tensor: Tensor, mappings: dict[int, UntypedStorage]) -> None:
        """The tensors of one call share their `mappings`, so that their aliases overlap where they do."""
        self.tensor = tensor
        if type(tensor := dense(tensor)) is not Tensor:
            check_plain("a tensor", tensor)
        self._storage = storage = tensor.untyped_storage()
        self._address = storage.data_ptr()
        if not self._address and tensor.numel():
            raise bad_argument(f"the tensor has {tensor.numel()} elements, and its storage has been freed")
        alias = _from_dlpack(to_dlpack(tensor))
        if not storage.is_shared():
            alias.untyped_storage().pin = _core.pin(_sharing_function(), storage._cdata)
        elif storage.resizable() and tensor.numel():  # PyTorch would not know a pinned storage as shared any more.
            if self._address not in mappings:
                memory = _core.map_again(self._address, storage.nbytes())
                mappings[self._address] = torch.from_numpy(memory).untyped_storage()
            alias.set_(mappings[self._address], tensor.storage_offset(), tensor.shape, tensor.stride())
        # DLPack drops the marks of a tensor whose memory holds the conjugate or the opposite of its values.
        alias = alias.conj() if tensor.is_conj() else alias
        self.alias: Tensor = _neg_view(alias) if tensor.is_neg() else alias

    def has_moved(self) -> bool:
        """Whether the storage has left the memory that `alias` writes."""
        return bool(self._storage.data_ptr() != self._address)


class Loans:
    """The loans of one collective."""

    def __init__(self) -> None:
        self._by_alias: dict[int, Loan] = {}
        self._mappings: dict[int, UntypedStorage] = {}

    def take(self, arguments: Iterable[Any]) -> list[Any]:
        """A copy of the arguments, and of the lists among them, with an alias in the place of each tensor."""
        taken = []
        for argument in arguments:
            if isinstance(argument, (list, tuple)):
                taken.append(self.take(argument))
            elif isinstance(argument, Tensor):
                loan = Loan(argument, self._mappings)
                self._by_alias[id(loan.alias)] = loan
                taken.append(loan.alias)
            else:
                taken.append(argument)
        return taken

    def behind(self, aliases: Iterable[Tensor]) -> list[Loan]:
        return [self._by_alias[id(alias)] for alias in aliases]


def moved_error(call: str) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"{call}: a tensor's storage was resized, moved or freed before the result reached it; wait for the call first"
    )


@functools.cache
def _sharing_function() -> int:
    """The address of `c10::newStorageImplFromRefcountedDataPtr`."""
    with private_names_of("torch"):
        function = ctypes.CDLL(torch._C.__file__)["_ZN3c1035newStorageImplFromRefcountedDataPtrERKNS_7StorageE"]
    return ctypes.c_size_t.from_buffer(function).value
