"""What PyTorch builds on a process group, each against the same on gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

from .groups import assert_same_as_on_gloo, ranks, values


def trained(model, steps, step):
    """The parameters after `steps` calls of `step`, which computes their gradients."""
    before = [parameter.clone() for parameter in model.parameters()]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for number in range(steps):
        optimizer.zero_grad()
        step(number)
        optimizer.step()
    assert not any(map(torch.equal, before, model.parameters()))
    return [parameter.detach() for parameter in model.parameters()]


class Branches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)
        self.branches = torch.nn.ModuleList(torch.nn.Linear(4, 1) for _ in range(2))

    def forward(self, x, branch):
        return self.branches[branch](self.norm(x)).square().mean()


def test_uneven_inputs_join_with_unused_parameters():
    def body(rank):
        torch.manual_seed(rank)
        model = DistributedDataParallel(Branches(), find_unused_parameters=True)
        with model.join():
            trained(model, 2 + 3 * rank, lambda number: model(torch.randn(8, 4), number % 2).backward())
        return model.state_dict()

    first, second = assert_same_as_on_gloo(body)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_a_compiled_data_parallel_model_trains():
    def body(rank):
        torch.manual_seed(rank)
        model = torch.compile(DistributedDataParallel(Branches(), find_unused_parameters=True), backend="eager")
        return trained(model, 4, lambda number: model(torch.randn(8, 4), number % 2).backward())

    assert_same_as_on_gloo(body)


def test_a_fully_sharded_model_trains():
    def body(rank):
        torch.manual_seed(0)
        mesh = init_device_mesh("cpu", (2,))
        model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Tanh(), torch.nn.Linear(16, 2))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
        for step in range(3):
            optimizer.zero_grad()
            model[2].unshard(async_op=True)
            model(values(step + 10 * rank, 4, 8) / 4).square().mean().backward()
            optimizer.step()
        return [parameter.full_tensor().detach() for parameter in model.parameters()]

    assert_same_as_on_gloo(body)


def test_compiled_code_may_communicate_and_none_of_the_backend_is_compiled():
    def body(rank):
        operations = set()

        def record(graph, _inputs):
            operations.update(node.target.__name__ for node in graph.graph.nodes if node.op.startswith("call_"))
            return graph

        @torch.compile(backend=record)
        def exchange(x):
            x = torch.neg(x)
            dist.broadcast(x, 1, async_op=True).wait()
            sending = dist.isend(x, 1 - rank)
            dist.irecv(y := torch.empty_like(x), 1 - rank).wait()
            sending.wait()
            return torch.abs(y)

        assert exchange(torch.full((2, 2), 2.0 * rank)).tolist() == [[2, 2], [2, 2]]
        assert operations == {"neg", "empty_like", "abs"}

    ranks(2, body)


@pytest.mark.parametrize("schedule", ["Schedule1F1B", pytest.param("ScheduleGPipe", marks=pytest.mark.full)])
def test_a_pipeline_of_two_stages_trains(schedule):
    def body(rank):
        torch.manual_seed(rank)
        layers = (torch.nn.Linear(16, 1),) if rank else (torch.nn.Linear(8, 16), torch.nn.Tanh())
        model = torch.nn.Sequential(*layers)
        stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
        pipeline = getattr(pipelining, schedule)(stage, 4, loss_fn=torch.nn.functional.mse_loss)

        def step(number):
            x = values(number, 32, 8) / 4
            pipeline.step(target=x.mean(1, keepdim=True)) if rank else pipeline.step(x)

        return trained(model, 5, step)

    assert_same_as_on_gloo(body)


def test_a_checkpoint_is_saved_in_the_background(tmp_path):
    def body(rank):
        mesh = init_device_mesh("cpu", (2,))
        saved = {"sharded": distribute_tensor(values(0, 6, 3), mesh, [Shard(0)]), "whole": values(1, 4)}
        checkpoint.async_save(saved, checkpoint_id=tmp_path).result()
        loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
        checkpoint.load(loaded, checkpoint_id=tmp_path)
        assert loaded["sharded"].full_tensor().equal(values(0, 6, 3)) and loaded["whole"].equal(values(1, 4))

    ranks(2, body)
