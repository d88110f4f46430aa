"""Keeping torch.compile out of the backend."""

import inspect
from typing import TypeVar

from symfuse._versions import private_names_of

with private_names_of("torch"):
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Class = TypeVar("Class", bound=type)


def untraced(cls: Class) -> Class:
    """Makes the methods of `cls`, and all that they call, as opaque to Dynamo as a native backend's are.

    `torch.compiler.disable` would do that too, but it imports the compiler, which takes seconds, and slows every call.
    """
    for member in vars(cls).values():
        if inspect.isfunction(function := getattr(member, "fget", member)):
            # The first is for calls from outside a trace, such as DDP's through C++, and the second for those within.
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
            vars(function)["_torchdynamo_disable"] = True
    return cls
