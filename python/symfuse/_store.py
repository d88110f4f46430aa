"""A job's bootstrap through one of PyTorch's key-value stores."""

import os
import secrets
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

from symfuse._errors import TimeoutError
from symfuse._versions import private_names_of

_launcher_stores: dict[tuple[str, str], Any] = {}
_LAUNCHER_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class StoreGather:
    """The all-gather of one `init`.

    A store outlives jobs: it still holds the keys of earlier ones, and of attempts that torchrun has restarted, and no
    counter is the same in all processes after those. So PEs first agree on a random prefix. Each leaves a new word
    under its number, and PE 0 answers every word that it finds, until the PE has used the answer.
    """

    def __init__(self, store: Any, pe: int, pes: int, timeout: float) -> None:
        self._store = store
        self._pe = pe
        self._pes = pes
        self._timeout = timeout
        self._prefix: str | None = None
        self._round = 0

    def __call__(self, mine: bytes) -> list[bytes]:
        if self._prefix is None:
            self._prefix = self._offer_prefix() if self._pe == 0 else self._ask_for_prefix()
        self._round += 1
        keys = [f"symfuse/{self._prefix}/{self._round}/{pe}" for pe in range(self._pes)]
        self._store.set(keys[self._pe], mine)
        for _ in self._until_set(dict(enumerate(keys))):
            pass
        return [bytes(value) for value in self._store.multi_get(keys)]

    def _offer_prefix(self) -> str:
        prefix = secrets.token_hex(8)
        for missing in self._until_set({pe: f"symfuse/{prefix}/1/{pe}" for pe in range(1, self._pes)}):
            for pe in missing:
                if self._store.check([f"symfuse/word/{pe}"]):
                    word = self._store.get(f"symfuse/word/{pe}").decode()
                    self._store.compare_set(f"symfuse/answer/{word}", "", prefix)
        return prefix

    def _ask_for_prefix(self) -> str:
        word = secrets.token_hex(8)
        self._store.set(f"symfuse/word/{self._pe}", word)
        for _ in self._until_set({0: f"symfuse/answer/{word}"}):
            pass
        return str(self._store.get(f"symfuse/answer/{word}").decode())

    def _until_set(self, keys: dict[int, str]) -> Iterator[list[int]]:
        """Yields the PEs whose keys are missing, until none is. The store's own wait would not answer Ctrl-C."""
        start = time.monotonic()
        while keys := {pe: key for pe, key in keys.items() if not self._store.check([key])}:
            waited = time.monotonic() - start
            if 0 < self._timeout < waited:
                missing = ", ".join(map(str, keys))
                raise TimeoutError(f"init: timed out after {self._timeout:g} s waiting for PE {missing}", min(keys))
            yield list(keys)
            time.sleep(min(0.0002 + waited / 8, 0.05))


def host_of(store: Any) -> str:
    """Where the store's server is, or "" if that is not known."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return str(getattr(store, "host", os.environ.get("MASTER_ADDR", "")))


def has_torchruns_variables() -> bool:
    return all(os.environ.get(name) for name in _LAUNCHER_VARIABLES)


def launcher_store(timeout: float) -> tuple[Any, int, int]:
    """torchrun's store, this process's rank, and the number of ranks."""
    import torch.distributed

    address = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
    if address not in _launcher_stores:  # It is kept, because rank 0 may be its server.
        limit = timedelta(seconds=timeout if 0 < timeout < 1e6 else 1e6)
        _launcher_stores[address] = next(torch.distributed.rendezvous("env://", timeout=limit))[0]
    return _launcher_stores[address], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def group_store(group: Any) -> tuple[Any, int, int]:
    """The same for a process group."""
    with private_names_of("torch"):
        from torch.distributed.distributed_c10d import _get_process_group_store

    return _get_process_group_store(group), group.rank(), group.size()
