"""Every kind of expert against Transformers' own module, the grouped product, and loading one expert at a time."""

import dataclasses
import gc
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
import transformers
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts
from transformers.models.gemma4.modeling_gemma4 import Gemma4TextExperts
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.llama4.modeling_llama4 import Llama4TextMoe
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

import symfuse
from symfuse import InvalidArgumentError, Weight

from .jobs import on_pes, run
from .schemes import arrays_of, select, share, stack
from .values import assert_near, assert_same, batch, both_kinds, layer_tolerance, make, normal, plain

EXPERTS, HIDDEN, INTERMEDIATE = 5, 96, 64
SIZES = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": INTERMEDIATE}
TOLERANCE = layer_tolerance("float32", HIDDEN)

# Gate and up then have a deviation of about 8, so that a limit of 7 or 10 cuts off many.
X = torch.from_numpy(8 * normal(0, 23, HIDDEN))
ROUTING, IDS = torch.from_numpy(normal(1, 23, EXPERTS)).softmax(-1).topk(2)


def random_module(kind: type, family: str, **options: Any) -> Any:
    """In float64, with parameters that float32 holds."""
    config = transformers.AutoConfig.for_model(family, hidden_size=HIDDEN, **options)
    config._experts_implementation = "eager"
    module = kind(config).requires_grad_(False)
    for seed, (name, parameter) in enumerate(module.named_parameters()):
        parameter.copy_(torch.from_numpy(normal(seed, *parameter.shape)) * (3 if "bias" in name else HIDDEN**-0.5))
    return module.double()


def gpt_oss(**options: float) -> Any:
    return random_module(GptOssExperts, "gpt_oss", num_local_experts=EXPERTS, intermediate_size=INTERMEDIATE, **options)


def floats(data: torch.Tensor, bias: torch.Tensor | None = None) -> Weight:
    return Weight(data.float(), bias=None if bias is None else bias.float())


def outputs_of(gate_up: Any, down: Weight, routes: Any = (IDS, ROUTING), **options: Any) -> list[torch.Tensor]:
    """On two PEs, for each instruction set."""

    def body(world: symfuse.Team) -> np.ndarray:
        mine = symfuse.local_experts(world, EXPERTS)
        first = tuple(share(part, mine) for part in gate_up) if isinstance(gate_up, tuple) else share(gate_up, mine)
        return symfuse.MoeLayer(world, first, share(down, mine), num_experts=EXPERTS, **options)(X, *routes).numpy()

    return [y for isa in symfuse.machine_info().isas for y in run(2, body, isa=isa)]


def assert_computes(module: Any, gate_up: Any, down: Weight, **options: Any) -> None:
    expected = module(X.double(), IDS, ROUTING.double()).numpy()
    for y in outputs_of(gate_up, down, **options):
        assert_near(y, expected, TOLERANCE)


def assert_limit_matters(gate_up: torch.Tensor, limit: float) -> None:
    values = X.double() @ gate_up.mT
    assert min((values > limit).double().mean(), (values < -limit).double().mean()) > 0.05


@pytest.mark.parametrize("options", [{}, {"limit": 3.0, "alpha": 0.5}], ids=["defaults", "given"])
def test_gpt_oss_has_biases_and_interleaved_rows(options: dict[str, float]) -> None:
    module = gpt_oss(**{f"swiglu_{name}": value for name, value in options.items()})
    vars(module).update(options)  # Older releases ignore the configuration's.
    gate_up, bias = module.gate_up_proj.mT, module.gate_up_proj_bias
    down = floats(module.down_proj.mT, module.down_proj_bias)
    assert_limit_matters(gate_up, module.limit)
    assert_computes(module, floats(gate_up, bias), down, activation="gpt_oss", interleaved=True, **options)
    apart = tuple(floats(gate_up[:, first::2], bias[:, first::2]) for first in (0, 1))
    assert_computes(module, apart, down, activation="gpt_oss", **options)


@pytest.mark.parametrize("scheme", ["mxfp4_gpt_oss", "gptq", "fp8_blocks"])
def test_gpt_oss_in_a_format(scheme: str) -> None:
    module = gpt_oss()
    weights = []
    for seed, name in enumerate(["gate_up_proj", "down_proj"]):
        parameter = getattr(module, name).mT
        weight, values = stack(scheme, seed, *parameter.shape)
        parameter.copy_(torch.from_numpy(values))
        weights.append(dataclasses.replace(weight, bias=getattr(module, f"{name}_bias").float()))
    assert_computes(module, *weights, dtype="float32", activation="gpt_oss", interleaved=True)


def test_deepseek_v4_has_a_limit() -> None:
    sizes = {"n_routed_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    module = random_module(DeepseekV4Experts, "deepseek_v4", **sizes)
    assert_limit_matters(module.gate_up_proj, module.limit)
    assert_computes(module, floats(module.gate_up_proj), floats(module.down_proj), limit=10)


@pytest.mark.parametrize(
    ("theirs", "ours"), [("gelu_pytorch_tanh", "gelu_tanh"), ("gelu", "gelu"), ("relu", "relu"), ("silu", "silu")]
)
def test_gemma4_with_each_gated_activation(theirs: str, ours: str) -> None:
    sizes = {"num_experts": EXPERTS, "moe_intermediate_size": INTERMEDIATE}
    module = random_module(Gemma4TextExperts, "gemma4_text", hidden_activation=theirs, **sizes)
    module.gate_up_proj /= 4  # The two kinds of GELU differ most between 1 and 3.
    assert_computes(module, floats(module.gate_up_proj), floats(module.down_proj), activation=ours)


def test_nemotron_h_has_no_gate() -> None:
    module = random_module(NemotronHExperts, "nemotron_h", n_routed_experts=EXPERTS, moe_intermediate_size=INTERMEDIATE)
    assert_computes(module, floats(module.up_proj), floats(module.down_proj), activation="relu_squared")


def test_llama4_weights_the_input() -> None:
    sizes = {"num_local_experts": EXPERTS, "intermediate_size": INTERMEDIATE, "num_experts_per_tok": 2}
    module = random_module(Llama4TextMoe, "llama4_text", **sizes)
    module.router.weight /= 8  # Or the sigmoid would make every weight 1.
    module.shared_expert.down_proj.weight.zero_()
    routing, ids = module.router(X.double())[0].topk(2)
    gate_up, down = floats(module.experts.gate_up_proj.mT), floats(module.experts.down_proj.mT)
    for y in outputs_of(gate_up, down, (ids, routing.float()), weighting="input"):
        assert_near(y, module(X.double())[0].numpy(), TOLERANCE)


@both_kinds
@on_pes(3)
def test_grouped_products_between_dispatch_and_combine_make_any_expert(world: symfuse.Team, kind: str) -> None:
    placement = symfuse.Placement.from_owners([0, 0, 2, 2, 2])
    mine = symfuse.local_experts(world, EXPERTS, placement=placement)
    first, second = stack("gguf_q5_1", 0, EXPERTS, INTERMEDIATE, HIDDEN), normal(1, EXPERTS, HIDDEN, INTERMEDIATE)
    up = symfuse.GroupedMatmul(world, share(first.weight, mine))
    down = symfuse.GroupedMatmul(world, make(kind, second[mine]))
    assert (up.shape, down.shape) == ((len(mine), INTERMEDIATE, HIDDEN), (len(mine), HIDDEN, INTERMEDIATE))

    x, ids, weights = batch(world.pe, 9, hidden=HIDDEN)
    dispatcher = symfuse.Dispatcher(
        world, num_experts=EXPERTS, hidden_size=HIDDEN, dtype="float32", placement=placement
    )
    rows, offsets = dispatcher.dispatch(make(kind, x), make(kind, ids))
    assert down(abs(up(rows, offsets)), offsets, out=rows) is rows
    results = np.einsum("tshi,tsi->tsh", second[ids], abs(np.einsum("tsih,th->tsi", first.values[ids], x)))
    expected = np.einsum("tsh,ts->th", results, weights * (ids >= 0))
    assert_near(dispatcher.combine(rows, make(kind, weights)), expected, TOLERANCE)
    assert_same(up(rows, offsets, dtype="bfloat16"), make(kind, plain(up(rows, offsets)), "bfloat16"))


@on_pes(1)
def test_a_grouped_product_names_a_bad_argument(world: symfuse.Team) -> None:
    grouped = symfuse.GroupedMatmul(world, normal(0, 2, 5, 7))
    rows, offsets = normal(1, 3, 7), np.array([0, 1, 3])
    for arguments, message in [
        ((rows, offsets[:2]), "expert_offsets has 2 entries, expected 3"),
        ((rows, np.array([0, 4, 3])), "expert_offsets fall from 4 to 3"),
        ((rows[:2], offsets), "expert_offsets run from 0 to 3, expected 0 to 2"),
        ((rows, offsets.astype(np.int32)), r"expert_offsets is .*, expected int64 \[experts \+ 1\]"),
        ((rows[:, :6], offsets), r"rows has shape \[3, 6\], expected \[3, 7\]"),
        ((torch.from_numpy(rows).requires_grad_(), offsets), "rows requires a gradient"),
    ]:
        with pytest.raises(InvalidArgumentError, match=message):
            grouped(*arguments)
    assert_same(grouped(np.asfortranarray(rows), np.repeat(offsets, 2)[::2]), grouped(rows, offsets))


class Lender:
    """Hands out copies of one expert's matrices, and checks that none of an earlier expert is alive."""

    def __init__(self) -> None:
        self.experts: list[int] = []
        self._lent: list[weakref.ref[Any]] = []
        gc.disable()  # Arrays must not wait for the collector. This PE's process ends with the test.

    def holds_none(self) -> bool:
        return all(array() is None for array in self._lent)

    def lend(self, expert: int, *stacks: Weight) -> list[Weight]:
        assert self.holds_none()
        self.experts.append(expert)
        return [self._copy(select(weight, expert)) for weight in stacks]

    def _copy(self, weight: Weight) -> Weight:
        arrays = {name: array.view(torch.uint8).numpy().copy() for name, array in arrays_of(weight).items()}
        self._lent += map(weakref.ref, arrays.values())
        return dataclasses.replace(weight, **arrays)


def stacks() -> list[Weight]:
    shapes = [(INTERMEDIATE, HIDDEN), (INTERMEDIATE, HIDDEN), (HIDDEN, INTERMEDIATE)]
    schemes = ["mxfp4_gpt_oss", "mxfp8", "mxfp4"]
    return [stack(scheme, 0, EXPERTS, *shape).weight for scheme, shape in zip(schemes, shapes, strict=True)]


@on_pes(3)
def test_load_holds_one_expert_at_a_time_and_gives_the_same_bits(world: symfuse.Team) -> None:
    placement = symfuse.Placement.from_owners([0, 0, 2, 2, 2])
    mine = symfuse.local_experts(world, EXPERTS, placement=placement)
    options = {"dtype": "float32", "placement": placement, "quantize_activations": True, "activation": "gpt_oss"}
    options |= {"limit": 2.0, "alpha": 1.0, "weighting": "input"}
    weights, lender = stacks(), Lender()

    def loader(expert: int) -> Any:
        gate, up, down = lender.lend(expert, *weights)
        return (gate, up), down

    loaded = symfuse.MoeLayer.load(world, loader, **SIZES, **options)
    assert lender.experts == mine
    assert lender.holds_none()
    gate, up, down = (share(weight, mine) for weight in weights)
    whole = symfuse.MoeLayer(world, (gate, up), down, num_experts=EXPERTS, **options)
    assert loaded.weight_bytes == whole.weight_bytes
    assert_same(loaded(X, IDS, ROUTING), whole(X, IDS, ROUTING))


@pytest.mark.parametrize("quantize", [None, "int8", "q4_0"])
@on_pes(1)
def test_load_takes_plain_arrays(world: symfuse.Team, quantize: str | None) -> None:
    gate_up, down = normal(0, EXPERTS, 2 * INTERMEDIATE, HIDDEN), normal(1, EXPERTS, HIDDEN, INTERMEDIATE)
    options = {"dtype": np.float32, "quantize": quantize, "interleaved": True}
    loaded = symfuse.MoeLayer.load(world, lambda expert: (gate_up[expert], down[expert]), **SIZES, **options)
    whole = symfuse.MoeLayer(world, gate_up, down, num_experts=EXPERTS, **options)
    assert_same(loaded(X, IDS, ROUTING), whole(X, IDS, ROUTING))


@on_pes(1)
def test_a_grouped_product_loads_one_matrix_at_a_time(world: symfuse.Team) -> None:
    weight, lender = stacks()[0], Lender()
    options = {"quantize_activations": True}
    loaded = symfuse.GroupedMatmul.load(world, lambda index: lender.lend(index, weight)[0], experts=EXPERTS, **options)
    assert lender.experts == list(range(EXPERTS))
    assert lender.holds_none()
    offsets = torch.tensor([0, 4, 8, 9, 20, 23])
    assert_same(loaded(X, offsets), symfuse.GroupedMatmul(world, weight, **options)(X, offsets))
    with pytest.raises(KeyError):
        symfuse.GroupedMatmul.load(world, {0: select(weight, 0)}.__getitem__, experts=2)


@on_pes(2)
def test_a_loader_that_fails_on_one_pe_is_an_error_on_both(world: symfuse.Team) -> None:
    up, other, down = stacks()

    def load(last: Callable[[], Any] | None = None) -> symfuse.MoeLayer:
        def loader(expert: int) -> Any:
            return last() if last and expert == EXPERTS - 1 else (select(up, expert), select(down, expert))

        return symfuse.MoeLayer.load(world, loader, **SIZES, dtype="float32", activation="relu_squared")

    def raising(error: BaseException) -> Callable[[], None]:
        def fail() -> None:
            raise error

        return fail

    before = load()(X, IDS, ROUTING)
    missing = FileNotFoundError("no such shard")
    with pytest.raises(InvalidArgumentError, match="PE 1: expert 4: FileNotFoundError: no such shard") as caught:
        load(raising(missing))
    assert (caught.value.pe, caught.value.__cause__) == (1, [None, missing][world.pe])
    with pytest.raises([InvalidArgumentError, KeyboardInterrupt][world.pe]):
        load(raising(KeyboardInterrupt()))
    for result, message in [
        (None, "the loader's result is None"),
        ((select(up, 0), [1.0]), "down is a list"),
        ((select(up, 0), dataclasses.replace(select(down, 0), inputs=0.5)), r"down\.inputs is 0\.5"),
        ((up, select(down, 0)), r"up has shape \[5, 64, 48\], expected \[64, 48\]"),
        ((select(other, 0), select(down, 0)), "up.*mxfp"),
    ]:
        with pytest.raises(InvalidArgumentError, match=f"MoeLayer: PE 1: expert 4: {message}"):
            load(lambda result=result: result)
    with pytest.raises(InvalidArgumentError, match="MoeLayer: PE 0: loader is None"):
        symfuse.MoeLayer.load(world, [None, print][world.pe], **SIZES, dtype="float32")
    assert_same(load()(X, IDS, ROUTING), before)
