"""From the matrices that a caller gives `MoeLayer` to what the library needs to know of them."""

from collections.abc import Callable
from typing import Literal, Self

from symfuse._arrays import Array, dtype_name, reject
from symfuse._calls import reason
from symfuse._errors import Error, InvalidArgumentError, bad_argument
from symfuse._weight import Weight, as_weight

Activation = Literal["silu", "gelu", "gelu_tanh", "relu", "gpt_oss", "relu_squared"]
Matrix = Array | Weight
GateUp = Matrix | tuple[Matrix, Matrix]


def by_role(gate_up: GateUp, down: Matrix, activation: Activation) -> dict[str, Weight]:
    """The matrices by the names that errors give them: "down", and "gate_up", or "gate" and "up", or "up" alone."""
    if not isinstance(gate_up, tuple):
        given = {"up" if activation == "relu_squared" else "gate_up": gate_up}
    elif len(gate_up) == 2:
        given = {"gate": gate_up[0], "up": gate_up[1]}
    else:
        raise bad_argument(f"gate_up is a tuple of {len(gate_up)}, expected one matrix or (gate, up)")
    return {role: as_weight(role, matrix) for role, matrix in (given | {"down": down}).items()}


def sizes_of(stacks: dict[str, Weight], only_local_rows: bool) -> tuple[int, int]:
    """The hidden and the intermediate size. Whole matrices give them by `down`, as far as it can."""
    for role, stack in reversed(stacks.items()):
        if len(stack.data.shape) != 3:
            axes = "hidden, intermediate" if role == "down" else "outputs, hidden"
            reject(f"the shape of {role}", tuple(stack.data.shape), f"[experts, {axes}]")
    if only_local_rows:  # The outputs are cut, and the inputs never are.
        return _inputs_of(stacks, "up" if "up" in stacks else "gate_up"), _inputs_of(stacks, "down")
    _, hidden, row_length = stacks["down"].data.shape
    if stacks["down"].format is None:
        return hidden, row_length
    # A row of codes may end in unused ones, so only outputs can be counted.
    return hidden, stacks["up"].data.shape[1] if "up" in stacks else stacks["gate_up"].data.shape[1] // 2


def _inputs_of(stacks: dict[str, Weight], role: str) -> int:
    try:
        return stacks[role].shape[-1]
    except InvalidArgumentError as error:  # It comes from the library, but not from a collective call.
        raise bad_argument(f"{role}: {error}") from None


def tokens_dtype(matrices: dict[str, Weight]) -> str:
    """The type of the first matrix that has floats."""
    for matrix in matrices.values():
        if "float" in (name := dtype_name(matrix.data.dtype)):
            return name
    kinds = dict.fromkeys(matrix.format or dtype_name(matrix.data.dtype) for matrix in matrices.values())
    raise bad_argument(f"the weights are {' and '.join(kinds)}, so dtype must give the type of the tokens")


class ExpertLoader:
    """A caller's loader, for use inside a collective call.

    The library is only told why the loader failed. Its exception waits here until all PEs have agreed on an error.
    """

    def __init__(self, loader: Callable[[int], tuple[GateUp, Matrix]], activation: Activation) -> None:
        if not callable(loader):
            reject("loader", loader, "a function from an expert's id to (gate_up, down)")
        self._loader = loader
        self._activation = activation
        self._failure: BaseException | None = None

    def __call__(self, expert: int) -> dict[str, Weight] | bytes:
        try:
            matrices = self._loader(expert)
            if not isinstance(matrices, tuple) or len(matrices) != 2:
                reject("the loader's result", matrices, "a tuple (gate_up, down)")
            return by_role(*matrices, self._activation)
        except BaseException as error:
            self._failure = error
            return reason(error)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, agreed: BaseException | None, _traceback: object) -> None:
        failure, self._failure = self._failure, None
        if failure is None or not isinstance(agreed, Error):
            return
        if not isinstance(failure, Exception):
            raise failure  # Ctrl-C and sys.exit still end the program.
        agreed.__cause__ = failure
