import pytest
import torch

import symfuse

from .jobs import on_pes
from .schemes import select, share, stack
from .values import batch, experts, normal

# Inductor spends half a minute in the C++ compiler.
backends = pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])


def tensors(arrays):
    return [torch.from_numpy(array) for array in arrays]


@backends
@on_pes(2)
def test_every_operator_is_in_one_graph_and_gives_the_same_bits(world, backend):
    mine = symfuse.local_experts(world, 5)
    moe = symfuse.MoeLayer(world, *(stack[mine] for stack in tensors(experts())), num_experts=5)
    dispatcher = symfuse.Dispatcher(world, num_experts=5, hidden_size=24, dtype=torch.float32)
    weight = torch.nn.Parameter(torch.from_numpy(normal(world.pe, 6, 24)))
    packed = symfuse.PackedMatrix(world, weight.T)

    def block(x):
        ids, weights = symfuse.route(x[..., :5], 2, renormalize=True, team=world)
        y = moe(2 * x, ids, weights)
        rows = dispatcher.dispatch(y, ids)
        y = dispatcher.combine(-rows.tokens, weights)
        world.barrier()
        gathered = x.new_empty(4, *x.shape[1:])
        return (
            *symfuse.topk(y, 3),
            rows.expert_offsets,
            symfuse.matmul_reduce_scatter(world, y, weight.T),
            symfuse.matmul_all_reduce(world, y, packed, dtype=torch.bfloat16),
            symfuse.all_gather_matmul(world, y, packed, gathered=gathered),
            gathered,
            world.all_gather(y[: world.pe + 1], counts=[1, 2]),
            world.reduce_scatter(y, op="max"),
            world.all_to_all(y),
            world.reduce(y, 1),
            world.broadcast(y + 1, 1),
            world.all_reduce(y, out=torch.empty_like(y)),
        )

    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in (3, 7):
        x = torch.from_numpy(batch(world.pe, 2, tokens)[0])
        torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=0)


@backends
@on_pes(2)
def test_weights_in_a_format_are_in_one_graph_and_give_the_same_bits(world: symfuse.Team, backend: str) -> None:
    mine = symfuse.local_experts(world, 5)
    up, down = (share(stack(scheme, 0, 5, 64, 64).weight, mine) for scheme in ("gguf_q4_0", "fp8_blocks"))
    moe = symfuse.MoeLayer(world, up, down, num_experts=5, dtype="float32", activation="relu_squared")
    dispatcher = symfuse.Dispatcher(world, num_experts=5, hidden_size=64, dtype="float32")
    widen = symfuse.GroupedMatmul(world, share(stack("gptq", 1, 5, 80, 64).weight, mine), quantize_activations=True)
    narrow = symfuse.GroupedMatmul(world, normal(2, len(mine), 64, 80), quantize="q8_0")
    packed = symfuse.PackedMatrix(world, select(stack("nvfp4", 3, 2, 7, 64).weight, world.pe))

    def block(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        rows, offsets = dispatcher.dispatch(moe(x, ids, weights), ids)
        results = narrow(widen(rows, offsets, dtype=torch.bfloat16).relu(), offsets, out=torch.empty_like(rows))
        return symfuse.matmul_all_reduce(world, dispatcher.combine(results, weights), packed)

    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in (3, 7):
        inputs = tensors(batch(world.pe, tokens, hidden=64))
        torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=0, atol=0)


@backends
@on_pes(2)
def test_sliced_layers_are_in_one_graph_and_give_the_same_bits(world: symfuse.Team, backend: str) -> None:
    moe = symfuse.MoeLayer(world, *experts(5, 80, 72), num_experts=5, placement=symfuse.Placement.sliced())
    q, k, narrow = (symfuse.Linear(world, normal(rows, rows, 80), bias=normal(0, rows)) for rows in (80, 130, 7))

    def block(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, ...]:
        y = q(moe(x, ids, weights, same_tokens=True), same_tokens=True)
        if world.pe == 0:
            narrow(y)  # The other PE needs this call, though its result is unused here.
        else:
            y = y + narrow(y)[..., :1]
        outs = [y.new_empty((*y.shape[:-1], rows), dtype=torch.float16) for rows in (130, 7)]
        symfuse.Linear.forward_together((k, narrow), y, out=outs)
        return *outs, *symfuse.Linear.forward_together([q, k], y), k(y[0, 0], dtype=torch.bfloat16)

    compiled = torch.compile(block, fullgraph=True, backend=backend)
    for tokens in (3, 7):
        inputs = tensors(batch(0, 2, tokens, hidden=80))
        torch.testing.assert_close(compiled(*inputs), block(*inputs), rtol=0, atol=0)


@on_pes(2)
def test_compiled_layers_check_their_tokens_and_outputs(world: symfuse.Team) -> None:
    moe = symfuse.MoeLayer(world, *experts(), num_experts=5, placement=symfuse.Placement.sliced())
    linear = symfuse.Linear(world, normal(0, 3, 24))
    x, ids, weights = tensors(batch(world.pe, 2))
    for call in (lambda x: moe(x, ids, weights, same_tokens=True), lambda x: linear(x, same_tokens=True)):
        with pytest.raises(symfuse.MismatchError):
            torch.compile(call, fullgraph=True, backend="aot_eager")(x)

    outs = [torch.empty(2, 3), torch.empty(2, 3, dtype=[torch.float32, torch.float16][world.pe])]
    together = torch.compile(lambda x: symfuse.Linear.forward_together([linear] * 2, x, out=outs), backend="aot_eager")
    with pytest.raises(symfuse.InvalidArgumentError, match=r"linear: PE 1: .*(fp16|float16)"):
        together(x)
    # Graphs that were traced without `same_tokens` call the operator like this.
    assert torch.ops.symfuse.moe(moe._handle, x, ids, weights, 0).equal(moe(x, ids, weights))


@backends
@on_pes(2)
def test_a_collective_stays_when_one_pe_ignores_its_result(world, backend):
    def block(x):
        first, second = world.all_reduce(x), world.all_reduce(x, op="max")
        return second + first if world.pe == 0 else x

    result = torch.compile(block, fullgraph=True, backend=backend)(torch.tensor([1.0 + world.pe]))
    assert result.item() == [5, 2][world.pe]


@on_pes(2)
def test_a_compiled_call_refuses_a_gradient_on_every_pe(world):
    compiled = torch.compile(lambda x: world.all_reduce(x + 1), backend="aot_eager")
    with pytest.raises(symfuse.InvalidArgumentError, match="PE 1: x requires a gradient"):
        compiled(torch.ones(2, requires_grad=world.pe == 1))
    assert compiled(torch.ones(2)).tolist() == [4, 4]


def test_every_operator_is_kept_out_of_cuda_graphs():
    import symfuse.torch._ops  # noqa: F401

    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("symfuse::")]
    assert "symfuse::barrier" in names
    for name in names:
        assert torch.Tag.cudagraph_unsafe in getattr(torch.ops.symfuse, name.partition("::")[2]).default.tags
