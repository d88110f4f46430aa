import json
import os
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import symfuse
from symfuse.transformers import from_pretrained, parallelize

from . import families
from .jobs import ROOT, forked, on_pes, reserved_port, run, under_launcher
from .models import FAMILIES, IDS, assert_matches, expected, greedy, random_model
from .writers import change_config, change_tensors

SPELLINGS = {
    "mixtral": "experts.1.w3.weight",
    "qwen3_moe": "experts.1.up_proj.weight",
    "olmoe": "experts.1.up_proj.weight",
    "granitemoe": "input_linear.weight",
    "deepseek_v3": "experts.1.up_proj.weight",
}


def names_in(folder):
    return [name for file in folder.glob("*.safetensors") for name in load_file(file)]


@pytest.mark.parametrize("pes", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_loaded_model_matches_the_original(family, pes, tmp_path):
    random_model(family).save_pretrained(tmp_path, max_shard_size="20KB" if pes == 2 else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == (pes == 2)
    assert any(name.endswith(SPELLINGS[family]) for name in names_in(tmp_path))
    reference = expected(family)
    run(pes, lambda world: assert_matches(from_pretrained(tmp_path, world), reference))


def test_stacked_experts_and_the_generation_settings(tmp_path):
    model = random_model("qwen3_moe")
    model.generation_config.repetition_penalty = 1.5
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in names_in(tmp_path))
    reference = expected("qwen3_moe")[0], greedy(model)
    assert not reference[1].equal(expected("qwen3_moe")[1])
    run(2, lambda world: assert_matches(from_pretrained(str(tmp_path), world, batch="own"), reference))


def test_loading_in_another_type_gives_the_bits_of_parallelize(tmp_path):
    random_model("deepseek_v3").save_pretrained(tmp_path)

    def body(world):
        whole = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, dtype="bfloat16", attn_implementation="eager"
        )
        ours = from_pretrained(tmp_path, world, quantize="int8", dtype="bfloat16", attn_implementation="eager")
        assert ours.config._attn_implementation == "eager"
        torch.testing.assert_close(
            ours(IDS).logits, parallelize(whole, world, quantize="int8")(IDS).logits, rtol=0, atol=0
        )

    run(2, body)


def process_figure(file, field):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{field}:"))


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_a_pe_reads_and_holds_only_its_own_experts(family, tmp_path):
    def save(_):
        sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 512, "num_hidden_layers": 6}
        count = {"num_experts": 16} if family == "qwen3_moe" else {"num_local_experts": 16}
        model = random_model(family, vocab_size=16384, **sizes, **count)
        model.save_pretrained(tmp_path / "large")
        random_model(family).save_pretrained(tmp_path / "small")
        experts = sum(weight.nbytes for name, weight in model.named_parameters() if ".experts." in name)
        return sum(weight.nbytes for weight in model.parameters()) - experts, experts

    def load(world):
        from_pretrained(tmp_path / "small", world)  # Whatever gets imported is not the model's memory.
        Path("/proc/self/clear_refs").write_text("5")
        memory, read = process_figure("status", "VmRSS"), process_figure("io", "rchar")
        from_pretrained(tmp_path / "large", world)
        return 1024 * (process_figure("status", "VmHWM") - memory), process_figure("io", "rchar") - read

    ((dense, experts),) = forked(1, save)
    for peak, read in run(2, load):
        assert experts / 2 < peak < 1.1 * (dense + experts / 2 + experts / 6)
        assert dense + experts / 2 <= read < 1.02 * (dense + experts / 2)


def without(ending):
    return lambda folder: change_tensors(folder, lambda old: {name: None for name in old if name.endswith(ending)})


def with_tensor(name, tensor):
    return lambda folder: change_tensors(folder, lambda _: {name: tensor})


def configured(**fields):
    return lambda folder: change_config(folder, **fields)


def with_file(name, text):
    return lambda folder: (folder / name).write_text(text)


def rewritten(change):
    return lambda folder: (folder / "model.safetensors").write_bytes(
        change((folder / "model.safetensors").read_bytes())
    )


def overlapping(data):
    length = int.from_bytes(data[:8], "little")
    header = json.loads(data[8 : 8 + length])
    header["model.norm.weight"] = header["model.layers.0.input_layernorm.weight"]
    return data[:8] + json.dumps(header, separators=(",", ":")).encode().ljust(length) + data[8 + length :]


def with_cut_index(folder):
    (folder / "model.safetensors").rename(folder / "model-1.safetensors")
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.wei')


LAYER = "model.layers.1"
DAMAGES = [
    (without("layers.1.mlp.experts.4.up_proj.weight"), "lacks w3 or up_proj of expert 4 for model.layers.1"),
    (without("model.norm.weight"), "lacks model.norm.weight"),
    (configured(moe_intermediate_size=8), r"has shape \[16, 32\], and the model's is \[8, 32\]"),
    (configured(quantization_config={"quant_method": "bitsandbytes"}), "quantized by 'bitsandbytes'"),
    (rewritten(lambda data: data[:20000] + data[20000 - 4096 :]), "model.safetensors is not a safetensors file"),
    (rewritten(overlapping), "model.safetensors is not a safetensors file"),
    (with_cut_index, "model.safetensors.index.json is not a JSON object"),
    (configured(transformers_weights="other.safetensors"), "lacks other.safetensors, which its configuration names"),
    (configured(transformers_weights="../model.safetensors"), "expected a file inside"),
    (with_file("adapter_config.json", "{}"), "holds an adapter; merge it first"),
    (with_file("config.json", "[1]"), "cannot use config.json of /"),
    (with_file("generation_config.json", '{"eos_token'), "generation_config.json is not a JSON object"),
    (configured(hidden_size="wide"), r"cannot use config.json of /(?s:.*)hidden_size"),
    (configured(hidden_act="novel"), "cannot use the configuration of /.*novel"),
    (with_tensor("model.norm.weight", torch.ones(31)), r"model.norm.weight has shape \[31\], and .* is \[32\]"),
    (with_tensor(f"{LAYER}.self_attn.o_proj.weight", torch.ones(32, 8)), r"o_proj.weight has shape \[32, 8\]"),
    (with_tensor("lm_head.weight", torch.ones(97, 32).to(torch.float8_e5m2)), "lm_head.weight is .*e5m2.* no scales"),
    (with_tensor(f"{LAYER}.mlp.experts.5.up_proj.weight", torch.ones(16, 32)), "5.up_proj.weight, and .* 5 experts"),
    (with_tensor(f"{LAYER}.mlp.experts.4.w3.weight", torch.ones(16, 32)), "both .*4.up_proj.weight and .*4.w3.weight"),
    (with_tensor(f"{LAYER}.mlp.experts.down_proj", torch.ones(5, 32, 16)), "down_proj both stacked and in parts"),
    (rewritten(lambda data: data[:-50]), "ends in the middle of"),
    (rewritten(lambda data: b"version https://git-lfs.github.com/spec/v1\n"), "is not a safetensors file"),
    (lambda folder: (folder / "model.safetensors").unlink(), "has neither model.safetensors nor"),
]


@on_pes(2)
def test_a_damaged_checkpoint_on_one_pe_is_named_on_all(world, tmp_path):
    model = random_model("qwen3_moe")
    for index, (damage, message) in enumerate(DAMAGES):
        model.save_pretrained(folder := tmp_path / f"{world.pe}-{index}")
        if world.pe == 1:
            damage(folder)
        with pytest.raises(symfuse.InvalidArgumentError, match=f"from_pretrained: PE 1: .*{message}"):
            from_pretrained(folder, world)


def with_index(change):
    def edit(folder):
        path = folder / "model.safetensors.index.json"
        index = json.loads(path.read_text())
        change(index["weight_map"])
        path.write_text(json.dumps(index))

    return edit


def with_extra_tensor(folder):
    shard = min(folder.glob("*.safetensors"))
    save_file(load_file(shard) | {"steps": torch.ones(3, dtype=torch.uint32)}, folder / "other", {"format": "pt"})
    (folder / "other").replace(shard)


def with_stale_file(folder):
    (folder / "model.safetensors.index.json").rename(folder / "fresh.safetensors.index.json")
    random_model("qwen3_moe", initializer_range=0.1).save_pretrained(folder / "stale")
    (folder / "stale/model.safetensors").rename(folder / "model.safetensors")
    configured(transformers_weights="fresh.safetensors.index.json")(folder)


@pytest.mark.parametrize(
    "oddity",
    [
        with_index(lambda files: files.update({"model.layers.0.unused.weight": files["lm_head.weight"]})),
        with_index(lambda files: files.pop("model.layers.0.mlp.experts.1.up_proj.weight")),
        with_extra_tensor,
        with_stale_file,
    ],
)
def test_what_transformers_loads_loads_the_same(oddity, tmp_path):
    random_model("qwen3_moe").save_pretrained(tmp_path, max_shard_size="20KB")
    oddity(tmp_path)
    reference = expected("qwen3_moe")
    run(1, lambda _: assert_matches(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), reference))
    run(2, lambda world: assert_matches(from_pretrained(tmp_path, world), reference))


@on_pes(1)
def test_everyday_options(world, tmp_path):
    random_model("qwen3_moe").save_pretrained(tmp_path)
    everyday = {"low_cpu_mem_usage": True, "use_safetensors": True, "trust_remote_code": False}
    for device_map in ("cpu", torch.device("cpu"), {"": "cpu"}):
        assert_matches(from_pretrained(tmp_path, world, device_map=device_map, **everyday), expected("qwen3_moe"))
    assert from_pretrained(tmp_path, world, torch_dtype=torch.bfloat16).dtype == torch.bfloat16
    assert from_pretrained(tmp_path, world, torch_dtype="float16", dtype="bfloat16").dtype == torch.bfloat16
    absent = dict.fromkeys(("gguf_file", "quantization_config", "max_memory", "config"))
    assert from_pretrained(tmp_path, world, torch_dtype="auto", **absent).dtype == torch.float32
    for given in (tmp_path, transformers.AutoConfig.from_pretrained(tmp_path)):
        model = from_pretrained(tmp_path, world, config=given, attn_implementation="eager", torch_dtype="half")
        assert (model.config._attn_implementation, model.dtype) == ("eager", torch.float16)
    config = transformers.AutoConfig.from_pretrained(tmp_path, num_experts_per_tok=1)
    model = from_pretrained(
        tmp_path, world, config=config, generation_config=transformers.GenerationConfig(max_length=9)
    )
    assert (model.config.num_experts_per_tok, model.generation_config.max_length) == (1, 9)
    for options, message in [
        ({"device_map": "cuda:0"}, "device_map is 'cuda:0'"),
        ({"dtype": "bf16"}, "dtype is 'bf16'"),
        ({"num_expert": 3}, "num_expert is neither an option"),
        ({"config": config, "num_experts_per_tok": 2}, "num_experts_per_tok cannot be given beside config"),
    ]:
        with pytest.raises(symfuse.InvalidArgumentError, match=message):
            from_pretrained(tmp_path, world, **options)


@on_pes(1)
def test_a_packed_head_is_tied_again_only_to_the_embeddings_that_it_has(world, tmp_path):
    random_model("granitemoe").save_pretrained(tmp_path)
    for model in (
        from_pretrained(tmp_path, world, layers="all"),
        parallelize(random_model("granitemoe"), world, layers="all"),
    ):
        model.tie_weights()
        assert model.resize_token_embeddings(97) is model.model.embed_tokens
        with pytest.raises(symfuse.InvalidArgumentError, match="50 tokens in the place of 97"):
            model.resize_token_embeddings(50)
        with pytest.warns(UserWarning, match="load_state_dict cannot change"):
            report = model.load_state_dict({"model.embed_tokens.weight": torch.ones(97, 32)}, strict=False)
        assert report.unexpected_keys == ["model.embed_tokens.weight"]
        assert_matches(model, expected("granitemoe"))
        model.set_input_embeddings(torch.nn.Embedding(97, 32))
        with pytest.raises(symfuse.InvalidArgumentError, match="cannot take a new weight"):
            model.tie_weights()


@on_pes(1)
def test_a_multimodal_class_that_transformers_spells_otherwise(world, tmp_path):
    original = families.random_model("kimi_k25")
    original.save_pretrained(tmp_path)
    change_config(tmp_path, architectures=["KimiK25ForConditionalGeneration"])
    model = from_pretrained(tmp_path, world)
    assert type(model) is type(original)
    torch.testing.assert_close(families.outputs(model), families.outputs(original), rtol=0, atol=2e-4)


@pytest.mark.parametrize("stacked", [False, True])
@on_pes(2)
def test_a_copy_that_differs_in_any_quarter_of_one_matrix_is_found(world, stacked, tmp_path):
    model = random_model("qwen3_moe", num_experts=32, hidden_size=64, moe_intermediate_size=64)
    model.save_pretrained(folder := tmp_path / str(world.pe), save_original_format=not stacked)
    name = f"{LAYER}.mlp.experts.{'down_proj' if stacked else '21.down_proj.weight'}"
    whole = load_file(folder / "model.safetensors")[name].clone()
    for quarter in (slice(16), slice(48, None), (..., slice(16, 32))):
        damaged = whole.clone()
        (damaged[21] if stacked else damaged)[quarter] *= 1 - world.pe
        with_tensor(name, damaged)(folder)
        with pytest.raises(symfuse.MismatchError, match=f"different models: {name} in the checkpoint"):
            from_pretrained(folder, world)


@pytest.mark.parametrize("layers", ["experts", "all"])
@pytest.mark.parametrize("weight", ["model.norm.weight", "self_attn.q_proj.weight", "experts.down_proj"])
@on_pes(2)
def test_pes_that_hold_different_models_find_out_as_they_load(world, weight, layers, tmp_path):
    model = random_model("qwen3_moe")
    next(value for name, value in model.state_dict().items() if name.endswith(weight)).add_(world.pe)
    model.save_pretrained(folder := tmp_path / str(world.pe))
    message = f"different models: .*{weight.rpartition('.')[2]}.* on PE 0, and .* on PE 1"
    with pytest.raises(symfuse.MismatchError, match=message):
        from_pretrained(folder, world, layers=layers)
    with pytest.raises(symfuse.MismatchError, match=message):
        parallelize(model, world, layers=layers)
    assert model(IDS).logits.requires_grad  # It is as it was.


@pytest.mark.parametrize("family", ["granitemoe", "qwen2_moe"])
@on_pes(2)
def test_with_own_batches_the_routed_experts_alone_must_be_the_same(world, family, tmp_path):
    model = random_model(family)
    for name, weight in model.state_dict().items():
        weight.add_(0 if ".experts." in name else world.pe)
    model.save_pretrained(folder := tmp_path / str(world.pe))
    from_pretrained(folder, world, batch="own")
    next(weight for name, weight in model.state_dict().items() if name.endswith("experts.down_proj"))[0] += world.pe
    model.save_pretrained(folder)
    with pytest.raises(symfuse.MismatchError, match="different models"):
        from_pretrained(folder, world, batch="own")


@pytest.mark.parametrize("trust", [{}, {"trust_remote_code": True}])
@on_pes(1)
def test_code_in_a_checkpoint_is_never_run(world, trust, tmp_path):
    random_model("deepseek_v3").save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit('it ran')")
    for kind in ("deepseek_v3", "kimi_k2"):
        configured(model_type=kind, auto_map={"AutoConfig": "own.Config"})(tmp_path)
        assert_matches(from_pretrained(tmp_path, world, **trust), expected("deepseek_v3"))
    configured(model_type="novel")(tmp_path)
    with pytest.raises(symfuse.InvalidArgumentError, match="has no 'novel' model, and symfuse runs no code"):
        from_pretrained(tmp_path, world, **trust)


def save_tokenizer(folder):
    vocabulary = {f"w{index}": index for index in range(97)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)


def test_the_example_prints_what_the_original_generates(tmp_path, capfd):
    save_tokenizer(tmp_path)
    model = random_model("granitemoe")
    model.save_pretrained(tmp_path)

    def member(pe):
        os.environ.update(SYMFUSE_PE=str(pe), SYMFUSE_PES="2", SYMFUSE_RENDEZVOUS=f"tcp://127.0.0.1:{port}")
        sys.argv = ["generate.py", "w5 w6", "--model", str(tmp_path), "--max-new-tokens", "6"]
        runpy.run_path(ROOT / "examples/generate.py")
        sys.stdout.flush()

    with reserved_port() as port:
        forked(2, member)
    out, err = capfd.readouterr()
    assert out.split() == [f"w{token}" for token in greedy(model, torch.tensor([[5, 6]]), 6)[0, 2:].tolist()]
    assert "Loading experts: 100%" in err


@pytest.mark.full
def test_a_pretrained_model_answers():
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    words = [ROOT / "examples/generate.py", "What is the capital of France?", "--quantize=int8", "--max-new-tokens=12"]
    assert "Paris" in under_launcher(2, *words, timeout=1800)
