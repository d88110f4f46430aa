"""What happens to a model that stays up: stopping, idling, threads, and things done to it afterwards."""

import copy
import io
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import safetensors.torch
import torch
from transformers import ContinuousBatchingConfig

import symfuse
from symfuse.transformers import expert_load, parallelize, serve

from . import families
from .jobs import ROOT, forked, on_pes, reserved_port, run
from .models import IDS, assert_matches, expected, greedy, random_model
from .test_loading import save_tokenizer


@pytest.mark.parametrize("layers", ["experts", "all"])
@pytest.mark.parametrize("gate", ["silu", "tanh"])
@on_pes(2)
def test_caches_from_different_prompts_give_each_pe_its_own_logits(world, gate, layers):
    def continued(model):
        return model(IDS[:1, :3], past_key_values=copy.deepcopy(cache)).logits

    original = random_model("qwen3_moe", hidden_act=gate).requires_grad_(False)
    cache = original(IDS[world.pe, None], use_cache=True).past_key_values
    model = parallelize(random_model("qwen3_moe", hidden_act=gate), world, layers=layers)
    with pytest.warns(UserWarning, match="hidden states differ"):
        torch.testing.assert_close(continued(model), continued(original), rtol=0, atol=1e-4)


@pytest.mark.parametrize("search", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 2}])
@on_pes(3)
def test_all_stop_where_pe_0_does(world, search):
    def generate(model, length):
        stop = [lambda ids, *_, **__: torch.full((len(ids),), ids.shape[1] >= length)]
        return model.generate(IDS[:1], max_new_tokens=20, do_sample=False, stopping_criteria=stop, **search)

    model = parallelize(random_model("qwen3_moe"), world)
    assert generate(model, [11, 9, 99][world.pe]).equal(generate(random_model("qwen3_moe"), 11))


def test_a_time_limit_is_pe_0s():
    def body(world):
        model = parallelize(random_model("qwen3_moe"), world)
        limits = [0.02] * 10 + [[0.02, None][world.pe]]
        return [model.generate(IDS, max_new_tokens=10**5, max_time=limit).tolist() for limit in limits]

    first, second = run(2, body)
    assert first == second


@on_pes(3)
def test_a_server_idles_for_longer_than_the_timeout(world):
    model = parallelize(random_model("qwen3_moe"), world, batch="own", layers="all")
    reference = expected("qwen3_moe")
    world.barrier()
    world.timeout = 1
    for _ in range(2 if world.pe == 0 else 0):
        time.sleep(1.5)
        assert_matches(model, reference)
    serve(model)
    assert world.timeout == 1


@pytest.mark.parametrize("layer", [0, 1])
def test_a_stall_inside_a_call_still_ends_a_server(layer):
    def body(world):
        model = parallelize(random_model("qwen3_moe"), world, batch="own")
        world.timeout = 0.5
        model.model.layers[layer].register_forward_pre_hook(lambda *_: time.sleep(2))
        with pytest.raises(symfuse.TimeoutError) as caught:
            serve(model) if world.pe else model(IDS)
        return caught.value.pe

    assert run(2, body, close=False) == [0, 0]


def test_an_idle_server_ends_with_its_client():
    def body(world):
        model = parallelize(random_model("qwen3_moe"), world, batch="own")
        if world.pe == 0:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(symfuse.PeerLostError) as caught:
            serve(model)
        return caught.value.pe

    assert run(2, body, close=False) == [None, 0]


@pytest.mark.parametrize(("pes", "batch"), [(1, "same"), (2, "own")])
def test_threads_take_turns(pes, batch):
    prompts = [IDS[row : row + 1, first:] for row in range(2) for first in range(3)]
    answers = [greedy(random_model("qwen3_moe"), prompt).tolist() for prompt in prompts]

    def body(world):
        # Two models on one team, as a draft model and its target are.
        models = [parallelize(random_model("qwen3_moe"), world, batch=batch, layers="all")]
        models += [parallelize(random_model("qwen3_moe"), world)] if pes == 1 else []
        if world.pe == 0:
            sys.setswitchinterval(1e-5)
            with ThreadPoolExecutor(4) as threads:
                results = threads.map(greedy, models * len(prompts), prompts)
                assert [result.tolist() for result in results] == answers
        if batch == "own":
            serve(models[0])

    run(pes, body)


@on_pes(2)
def test_a_call_from_a_pe_that_is_serving_is_refused(world):
    model = parallelize(random_model("qwen3_moe"), world, batch="own")
    side = world.split(0)
    if world.pe == 0:
        model(IDS)  # It returns once PE 1 is serving.
        side.barrier()
        side.barrier()
        return serve(model)
    (server := threading.Thread(target=serve, args=[model])).start()
    side.barrier()
    with pytest.raises(symfuse.InvalidArgumentError, match="is in serve"):
        model(IDS)
    side.barrier()
    return server.join()


@on_pes(2)
def test_an_error_in_a_dense_layer_on_one_pe_leaves_nobody_waiting(world):
    model = parallelize(random_model("qwen3_moe"), world, batch="own", layers="all")
    if world.pe == 0:
        narrow = model.lm_head.register_forward_pre_hook(lambda _, inputs: inputs[0][..., 1:])
        with narrow, pytest.raises(symfuse.InvalidArgumentError, match="31"):
            model(IDS)
    else:
        model(IDS)
    world.barrier()


def save_adapter(folder, **targets):
    settings = peft.LoraConfig(r=2, init_lora_weights=False, **targets)
    adapted = peft.get_peft_model(random_model("qwen3_moe"), settings).eval()
    adapted.save_pretrained(folder)
    return adapted


@on_pes(2)
def test_an_adapter_on_the_experts_must_be_merged_first(world, tmp_path):
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    adapted = save_adapter(folder := tmp_path / str(world.pe), **targets)
    reference = adapted(IDS).logits.detach()
    with pytest.raises(symfuse.InvalidArgumentError, match="has an adapter; merge it first"):
        parallelize(adapted, world)
    for load in (peft.PeftModel.from_pretrained, lambda model, folder: model.load_adapter(folder)):
        model = parallelize(random_model("qwen3_moe"), world)
        with pytest.raises(symfuse.InvalidArgumentError, match="merge it first"):
            load(model, str(folder))
    merged = parallelize(adapted.merge_and_unload(), world)
    torch.testing.assert_close(merged(IDS).logits, reference, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(2)
def test_an_adapter_on_the_attention_works_before_and_after(world, layers, tmp_path):
    adapted = save_adapter(folder := tmp_path / str(world.pe), target_modules=["q_proj", "o_proj"])
    reference = adapted(IDS).logits.detach()
    assert (reference - expected("qwen3_moe")[0]).abs().max() > 0.1
    after = peft.PeftModel.from_pretrained(parallelize(random_model("qwen3_moe"), world, layers=layers), folder)
    for model in (after, parallelize(adapted, world, layers=layers)):
        torch.testing.assert_close(model(IDS).logits, reference, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(1)
def test_a_copy_would_lack_the_packed_weights(world, layers):
    model = parallelize(random_model("qwen3_moe"), world, layers=layers)
    for part in (model, model.model.layers[0], *[model.lm_head] * (layers == "all")):
        for duplicate in (copy.deepcopy, lambda part: torch.save(part, io.BytesIO())):
            with pytest.raises(symfuse.InvalidArgumentError, match="would lose the weights"):
                duplicate(part)
    assert_matches(model, expected("qwen3_moe"))


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(1)
def test_no_way_of_saving_leaves_out_the_packed_weights(world, layers, tmp_path):
    original = random_model("qwen3_moe")
    model = parallelize(random_model("qwen3_moe"), world, layers=layers)
    state = model.state_dict()
    assert {name: (each.shape, each.dtype, each.numel()) for name, each in state.items()} == {
        name: (each.shape, each.dtype, each.numel()) for name, each in original.state_dict().items()
    }
    for save in [
        lambda: torch.save(state, io.BytesIO()),
        lambda: torch.save(dict(model.named_parameters()), io.BytesIO()),
        lambda: {name: each.detach().cpu() for name, each in state.items()},
        lambda: copy.deepcopy(state),
        lambda: safetensors.torch.save(state),
        lambda: safetensors.torch.save_model(model, tmp_path / "model.safetensors"),
        lambda: type(model).save_pretrained(model, tmp_path),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match="would lose the weights"):
            save()
    assert not list(tmp_path.glob("*.safetensors"))
    with pytest.raises(RuntimeError, match="would lose the weights"):
        original.load_state_dict(state)


@on_pes(1)
def test_a_part_without_experts_is_saved_only_if_it_is_whole(world, tmp_path):
    whole = parallelize(families.random_model("qwen3_vl_moe"), world).model.visual
    whole.save_pretrained(tmp_path / "whole")
    assert len(safetensors.torch.load_file(tmp_path / "whole/model.safetensors")) == len(list(whole.parameters()))
    packed = parallelize(families.random_model("qwen3_vl_moe"), world, layers="all").model.visual
    with pytest.raises(symfuse.InvalidArgumentError, match="would lose the weights"):
        packed.save_pretrained(tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(1)
def test_an_adapter_can_still_be_saved(world, layers, tmp_path):
    reference = save_adapter(tmp_path, target_modules=["q_proj", "o_proj"])(IDS).logits
    wrapped = peft.PeftModel.from_pretrained(parallelize(random_model("qwen3_moe"), world, layers=layers), tmp_path)
    within = parallelize(random_model("qwen3_moe"), world, layers=layers)
    within.load_adapter(str(tmp_path))
    for name, model in {"wrapped": wrapped, "within": within}.items():
        model.save_pretrained(tmp_path / name)
        restored = peft.PeftModel.from_pretrained(random_model("qwen3_moe"), tmp_path / name)
        torch.testing.assert_close(restored(IDS).logits, reference, rtol=0, atol=0)


@pytest.mark.parametrize("layers", ["experts", "all"])
@on_pes(1)
def test_packed_weights_take_no_new_values(world, layers):
    full = random_model("qwen3_moe").state_dict()
    model = parallelize(random_model("qwen3_moe"), world, layers=layers)
    kept = {name for name, weight in model.named_parameters() if weight.numel()}
    model.load_state_dict({name: full[name] for name in kept})
    model.load_state_dict(model.state_dict())
    other = parallelize(random_model("qwen3_moe"), world, layers=layers)
    with pytest.warns(UserWarning, match="cannot change"), pytest.raises(RuntimeError, match="Unexpected key"):
        model.load_state_dict(other.state_dict())
    with pytest.warns(UserWarning, match="load_state_dict cannot change"):
        assert set(model.load_state_dict(full, strict=False).unexpected_keys) == set(full) - kept
    if layers == "all":
        with pytest.raises(symfuse.InvalidArgumentError, match=r"packed lm_head\.weight, so .* a new weight"):
            model.lm_head.weight = torch.nn.Parameter(full["lm_head.weight"])
    assert_matches(model, expected("qwen3_moe"))


@on_pes(2)
def test_a_draft_model_on_a_team_of_its_own(world):
    model, alone = parallelize(random_model("qwen3_moe"), world, batch="own"), world.split(world.pe)
    if world.pe == 0:
        draft = parallelize(random_model("mixtral"), alone, layers="all")
        tokens = model.generate(IDS[:1], assistant_model=draft, max_new_tokens=8, do_sample=False)
        assert tokens.equal(expected("qwen3_moe")[1][:1])
        assert all(load.any() for load in expert_load(draft).values())
    serve(model)


def test_the_example_ends_if_it_cannot_listen(tmp_path):
    save_tokenizer(tmp_path)
    random_model("granitemoe").save_pretrained(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [sys.executable, ROOT / "examples/serve.py", "--model", tmp_path, "--port", str(taken.getsockname()[1])]
        result = subprocess.run(words, capture_output=True, text=True, timeout=120, check=False)
    assert result.returncode == 1 and "address already in use" in result.stderr


@on_pes(2)
def test_generation_with_a_paged_cache(world):
    model = parallelize(random_model("qwen3_moe"), world, batch="own", layers="all")
    if world.pe == 0:
        cache = ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=64)
        paged = {"cache_implementation": "paged", "continuous_batching_config": cache}
        assert model.generate(IDS, max_new_tokens=8, do_sample=False, **paged)[0].equal(expected("qwen3_moe")[1])
    serve(model)


def test_the_example_serves_whatever_arrives_whenever(tmp_path, capfd):
    save_tokenizer(tmp_path)
    model, length = random_model("granitemoe"), 40
    model.save_pretrained(tmp_path)
    prompts = [IDS[row : row + 1, first:] for row in range(2) for first in range(3)]
    answers = [greedy(model, prompt, length)[0, -length:].tolist() for prompt in prompts]

    def connect(line):
        for _ in range(600):
            try:
                connection = socket.create_connection(("127.0.0.1", port), timeout=60)
                connection.sendall(line)
                return connection
            except ConnectionRefusedError:
                time.sleep(0.1)
        raise TimeoutError("the server does not listen")

    def ask(line, delay=0.0):
        time.sleep(delay)
        with connect(line) as connection:
            return connection.makefile().read()

    def client():
        lines = [" ".join(f"w{token}" for token in prompt[0]).encode() + b"\r\n" for prompt in prompts]
        try:
            with connect(lines[0]) as impatient:
                impatient.recv(1)
            assert ask(b"\n").startswith("error: the prompt has 0 tokens")
            assert ask(b"\xff\n").startswith("error:")
            time.sleep(3)  # Longer than the timeout.
            with ThreadPoolExecutor(len(lines)) as threads:
                texts = threads.map(ask, lines, [0, 0, 0.02, 0.05, 0.1, 0.5])
            return [[int(word[1:]) for word in text.split()] for text in texts]
        finally:
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGTERM)

    def member(pe):
        if pe == 2:
            return client()
        if pe == 0:
            (tmp_path / "pid").write_text(str(os.getpid()))
        os.environ.update(SYMFUSE_PE=str(pe), SYMFUSE_PES="2", SYMFUSE_RENDEZVOUS=f"tcp://127.0.0.1:{meeting}")
        os.environ["SYMFUSE_TIMEOUT"] = "2.5"
        sys.argv = ["serve.py", "--model", str(tmp_path), "--max-new-tokens", str(length), "--port", str(port)]
        runpy.run_path(ROOT / "examples/serve.py")
        return "ended"

    with reserved_port() as meeting, reserved_port() as port:
        assert forked(3, member) == ["ended", "ended", answers]
    assert "Request 0 was cancelled." in capfd.readouterr().out
