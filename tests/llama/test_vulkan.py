"""symfuse beside llama.cpp's back end for Vulkan, on Mesa's software driver, whose queues really run ahead."""

import pytest
from conftest import ROOT

from .driver import SINGLES, each_of
from .models import ARCHITECTURES, of_size
from .tolerance import assert_within_rounding

MODULE = ROOT / "build-ggml/vulkan/bin/libggml-vulkan.so"
# ggml passes a software driver over unless it is named.
VULKAN = {"GGML_BACKEND_PATH": str(MODULE), "GGML_VK_VISIBLE_DEVICES": "0", "VK_LOADER_DRIVERS_SELECT": "lvp*"}
MODELS = {name: ARCHITECTURES[name] for name in ("qwen3moe", "gpt-oss", "deepseek2", "merged gate and up")}

pytestmark = pytest.mark.full


def run_beside_vulkan(driver, stock, model, share, pes):
    driver.timeout = 900  # Mesa takes minutes to compile the shaders.
    run = driver(model, "--cpu-moe", pes=pes, env=VULKAN | {"SYMFUSE_GPU_SHARE": str(share)})
    assert "symfuse: Vulkan0 " in run.err
    assert_within_rounding(run.logits, stock, model)
    return run.trace.calls("moe")


@pytest.mark.parametrize(("share", "pes"), [("auto", 1), (0.3, 3), (1, 1)])
@each_of(MODELS)
def test_vulkan_multiplies_its_share(driver, stock, model, share, pes):
    calls = run_beside_vulkan(driver, stock, model, share, pes)
    assert calls == dict.fromkeys(model.named("ffn_down_exps"), SINGLES + (share != 1))


def test_a_buffer_is_filled_again_only_once_it_has_been_sent(driver, stock):
    model = of_size(layers=1, width=4096, count=96)
    assert set(run_beside_vulkan(driver, stock, model, 1, 1).values()) == {SINGLES}
