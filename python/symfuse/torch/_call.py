"""One call of a collective, from its arguments to its result."""

import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

from torch import Tensor

from symfuse._calls import is_shared, refuse
from symfuse._errors import Error, MismatchError
from symfuse._team import Team
from symfuse.torch._agreement import explained
from symfuse.torch._collectives import DEFAULTS, Unwritten
from symfuse.torch._loans import Loan, Loans, moved_error
from symfuse.torch._reductions import name_of

LongForm = Callable[..., Sequence[Tensor]]
ShortForm = Callable[..., tuple[Any, ...]]

_NO_TIMEOUT = timedelta()


class Call:
    """It is made in the caller's thread, and may run later in another. A bad argument on one rank fails it on all."""

    __slots__ = ("_args", "_fault", "_kwargs", "_loans", "_long_form", "_opts", "_team", "is_async", "name")

    def __init__(
        self,
        team: Team,
        name: str,
        long_form: LongForm,
        short_form: ShortForm | None,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self._team, self.name, self._long_form = team, name, long_form
        self._args, self._kwargs, self._opts = args, kwargs, DEFAULTS
        self._loans: Loans | None = None
        self._fault: Exception | None = None
        self.is_async = True
        try:
            if hasattr(last := kwargs.get("opts", args[-1] if args else None), "asyncOp"):
                self._opts = last
            elif short_form and _is_short(args, kwargs):
                self._args, self._kwargs = short_form(*args, **kwargs), {}
                self._opts = self._args[-1]
            self.is_async = self._opts.asyncOp
            if self.is_async and self._opts is not DEFAULTS:
                self._keep_options()
            # Only another thread could change the tensors of a call that blocks.
            if self.is_async or threading.active_count() > 1:
                self._borrow_tensors()
        except Exception as error:
            self._fault = error  # The peers hear of it when this call has its turn.

    def run(self) -> Sequence[Tensor]:
        """Collective. Returns the tensors of its result."""
        team, opts = self._team, self._opts
        try:
            if self._fault:
                raise self._fault
            if opts.timeout <= _NO_TIMEOUT:
                result = self._long_form(team, *self._args, **self._kwargs)
            else:
                result = self._run_within(opts.timeout)
        except MismatchError as error:
            call = f"{self.name}({name_of(opts.reduceOp)})" if "reduce" in self.name else self.name
            raise explained(team, error, call) from None
        except Exception as error:
            if is_shared(error) or (agreed := refuse(team._native, self.name, error)) is None:
                raise
            raise agreed from (None if isinstance(error, Error) else error)
        if self._loans is None:
            return result
        loans = self._loans.behind(result)
        if any(map(Loan.has_moved, loans)) and not isinstance(result, Unwritten):
            raise moved_error(self.name)
        return [loan.tensor for loan in loans]

    def _run_within(self, timeout: timedelta) -> Sequence[Tensor]:
        usual, self._team.timeout = self._team.timeout, timeout
        try:
            return self._long_form(self._team, *self._args, **self._kwargs)
        finally:
            if self._team.timeout == timeout.total_seconds():  # Or the group has been given a new one meanwhile.
                self._team.timeout = usual

    def _keep_options(self) -> None:
        """The caller may change its own for the next call."""
        given, self._opts = self._opts, type(self._opts)()
        for field in ("timeout", "reduceOp", "rootRank", "rootTensor"):
            if hasattr(given, field):
                setattr(self._opts, field, getattr(given, field))
        if "opts" in self._kwargs:
            self._kwargs["opts"] = self._opts
        else:
            self._args = (*self._args[:-1], self._opts)

    def _borrow_tensors(self) -> None:
        self._loans = Loans()
        self._args = self._loans.take(self._args)
        if self._kwargs:
            self._kwargs = dict(zip(self._kwargs, self._loans.take(self._kwargs.values()), strict=True))


def _is_short(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Without options, a long form has nothing but lists, or else means the same as the short form."""
    return not all(isinstance(value, list | tuple) for value in (*args, *kwargs.values()))
