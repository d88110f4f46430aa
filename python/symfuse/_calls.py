"""What surrounds a call into the library: telling the peers of a bad argument, and stepping aside for torch.compile."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

from symfuse import _core
from symfuse._errors import Error, InvalidArgumentError, OutOfMemoryError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# A compiled graph holds only tensors and numbers, so it names teams and layers by their keys here.
by_handle: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_handles = itertools.count()


def new_handle(owner: object) -> int:
    handle = next(_handles)
    by_handle[handle] = owner
    return handle


def compiling() -> bool:
    """Whether torch.compile is tracing this call into a graph."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def traced() -> Any:
    """The operators as a graph holds them."""
    from symfuse.torch import _ops

    return _ops


def is_shared(error: BaseException) -> bool:
    """Whether the other PEs of a collective call raise an error too."""
    return isinstance(error, Error) and not error._local


@contextlib.contextmanager
def on_this_pe_alone() -> Iterator[None]:
    """Surrounds calls into the library whose errors the team does not hear of, though it may be waiting."""
    try:
        yield
    except (InvalidArgumentError, OutOfMemoryError) as error:
        error._local = True
        raise


def reason(error: BaseException) -> bytes:
    """What the other PEs are told of `error`."""
    words = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    return words.encode(errors="backslashreplace")


def refuse(team: _core.Team, name: str, error: Exception) -> InvalidArgumentError | None:
    """Takes the place of the collective call that `error` kept this PE from, and returns what all PEs agreed on."""
    try:
        _core.refuse(team, name, reason(error))
    except InvalidArgumentError as agreed:
        return agreed
    except Error:
        return None  # The job has ended, so nobody waits.


def collective(name: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Makes a failure of this PE before it reaches the library an error on every PE of the team."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                return function(*args, **kwargs)
            except Exception as error:
                if compiling() or is_shared(error):
                    raise
                team = _team_among((*args, *kwargs.values()))
                if team is None or (agreed := refuse(team, name, error)) is None:
                    raise
                raise agreed from (None if isinstance(error, Error) else error)

        return call

    return decorate


def _team_among(arguments: Iterable[object]) -> _core.Team | None:
    """The first argument that is a team, or belongs to one. A list or a tuple stands for its members."""
    for argument in arguments:
        for each in argument if isinstance(argument, list | tuple) else (argument,):
            if isinstance(native := getattr(getattr(each, "_team", each), "_native", None), _core.Team):
                return native
    return None
