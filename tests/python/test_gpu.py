import pytest
import torch

import symfuse

from .values import batch, experts, moe_reference

# Counting the devices does not start CUDA, which the other tests' forks could not inherit.
HAS_GPU = torch.cuda.device_count() > 0


def test_a_device_that_is_not_there_is_named():
    with symfuse.init(bind=False) as world:
        with pytest.raises(symfuse.InvalidArgumentError, match="device is 'meta', expected 'cpu' or a CUDA device"):
            world.alloc(1, torch.float32, device="meta")
        with pytest.raises(symfuse.InvalidArgumentError, match="one of PyTorch's for an array on cuda"):
            world.alloc(1, "float32", device="cuda")
        if not HAS_GPU:
            with pytest.raises(symfuse.InvalidArgumentError, match="device is 'cuda', and PyTorch finds no GPU"):
                world.alloc(1, torch.float32, device="cuda")


@pytest.mark.skipif(not HAS_GPU, reason="there is no GPU")
def test_results_stay_on_the_gpu_and_follow_the_current_stream():
    stacks, inputs = experts(), batch(0, 2, 3)
    expected = torch.from_numpy(moe_reference(*stacks, *inputs)).float()

    def body(world):
        torch.cuda.set_device(world.pe % torch.cuda.device_count())
        mine = symfuse.local_experts(world, 5)
        with torch.cuda.stream(torch.cuda.Stream()):
            moe = symfuse.MoeLayer(world, *(torch.from_numpy(stack[mine]).cuda() for stack in stacks), num_experts=5)
            x, ids, weights = (torch.from_numpy(array).cuda() for array in inputs)
            torch.cuda._sleep(10**8)  # A call on another stream would overtake what follows.
            y = moe(x.clone(), ids, weights)
            assert y.untyped_storage().resizable()  # It is PyTorch's own, so record_stream protects it.
            torch.testing.assert_close(y, expected.cuda(), rtol=1e-4, atol=1e-4)
            torch.testing.assert_close(world.all_reduce(y), 2 * y)
            torch.testing.assert_close(symfuse.topk(y, 3)[0], y.topk(3).values)
            torch.testing.assert_close(
                symfuse.matmul_all_reduce(world, y, x[0].T), 2 * y @ x[0].T, rtol=1e-4, atol=1e-4
            )

            inbox = world.alloc(4, torch.int32, device="cuda")
            world.put(inbox, torch.full_like(inbox, world.pe + 1), 1 - world.pe)
            world.barrier()
            return inbox.device.type, inbox.tolist()

    assert symfuse.spawn(body, pes=2) == [("cuda", [2] * 4), ("cuda", [1] * 4)]
