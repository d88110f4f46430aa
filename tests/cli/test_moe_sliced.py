import json

import numpy as np
import pytest
from moe_files import MoeCase

# Slices begin at multiples of 64, so these widths give the PEs unequal slices, and some none.
WIDTHS = {"hidden": 200, "intermediate": 130}
SMALL = ["moe", "-M", 7, "-K", 200, "--intermediate", 130, "--repeat", 1]


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_slicing_changes_nothing(symfuse, words, slicing=(), env=None):
    whole = symfuse.json(*words, "--out", "whole")
    sliced = symfuse.json(*words, "--sliced", *slicing, "--out", "sliced", env=env)
    assert (whole["verified"], sliced["verified"]) == (True, True)
    assert sliced["rows_per_expert"] == whole["rows_per_expert"]
    assert sliced["rate"] * sliced["seconds"] == pytest.approx(whole["rate"] * whole["seconds"])
    assert len(outputs(symfuse.folder / "sliced")) == sliced["pes"]
    assert outputs(symfuse.folder / "sliced") == outputs(symfuse.folder / "whole")


@pytest.mark.parametrize("data_type", range(5))
@pytest.mark.parametrize(
    ("pes", "trans_b", "weight_nz", "slicing"), [(2, 1, 0, []), (5, 0, 1, []), (4, 0, 0, ["--group-size", 2])]
)
def test_files_of_whole_experts_give_the_same_bytes(symfuse, tmp_path, data_type, pes, trans_b, weight_nz, slicing):
    case = MoeCase(pes=pes, data_type=data_type, trans_b=trans_b, weight_nz=weight_nz, **WIDTHS)
    case.write(tmp_path / "in")
    assert_slicing_changes_nothing(symfuse, [*case.flags(), "--data", "in"], slicing)


@pytest.mark.parametrize(
    "flags",
    [
        "--pes 1",
        "--pes 3 -M 0",
        "--pes 3 --data-type bf16 --weights q4_k --quantize-activations -K 512 --intermediate 256",
        "--pes 3 --weights fp8",
        "--weights int4 -K 201",
        "--weights nvfp4 --quantize-activations",
    ],
)
def test_generated_inputs_give_the_same_bytes(symfuse, flags):
    assert_slicing_changes_nothing(symfuse, [*SMALL, *flags.split()])


def test_experts_are_copied_from_pes_whose_memory_is_not_mapped(symfuse):
    words = [*SMALL, "--pes", 3, "--weights", "nvfp4"]
    assert_slicing_changes_nothing(symfuse, words, env={"SYMFUSE_TRANSPORT": "delayed"})


@pytest.mark.parametrize(
    ("flags", "ending", "placement", "group_size"),
    [
        ("", "int8-fp16", "whole", 1),
        ("--sliced", "int8-fp16, sliced", "sliced", 4),
        ("--sliced --group-size 2", "int8-fp16, sliced in groups of 2", "sliced", 2),
    ],
)
def test_the_report_names_the_placement_and_max_rows_limits_a_group(symfuse, flags, ending, placement, group_size):
    words = [*SMALL, "--pes", 4, "--max-rows", 5, *flags.split()]
    assert symfuse(*words)[0].splitlines()[0].endswith(ending)
    report = symfuse.json(*words)
    assert (report["placement"], report["group_size"], report["verified"]) == (placement, group_size, True)
    assert report["dropped"] == 4 * 7 * 8 - 5 * 4 // group_size


def test_each_command_needs_only_its_own_files_and_all_must_agree(symfuse, tmp_path, rendezvous):
    case = MoeCase(**WIDTHS)
    for pe in range(2):
        case.write(tmp_path / f"in{pe}")
        for which in (1, 2):
            case.path(tmp_path / f"in{pe}", f"matrix_b{which}_{1 - pe}").unlink()
    words = [*case.flags(), "--local-pes", 1, "--rendezvous", rendezvous]
    other = symfuse.start(*words, "--sliced", "--first-pe", 1, "--data", "in1", "--json")
    symfuse(*words, "--sliced", "--data", "in0")
    assert json.loads(other.communicate()[0])["verified"] is True
    assert np.array_equal(case.outputs(tmp_path / "out"), case.expected())

    for flags, saying in [([], "int8-fp16, --max-rows"), (["--sliced", "--trans-b", 1], "sliced, --trans-b 1")]:
        other = symfuse.start(*words, "--first-pe", 1, *flags)
        symfuse.refuses(*words, "--sliced", saying=saying)
        assert other.wait() == 2


@pytest.mark.parametrize(
    ("flags", "saying"),
    [
        ("--sliced --device cuda", "--sliced runs on CPUs only, not on --device cuda"),
        ("--sliced --pes 4 --group-size 3", "--group-size is 3, which does not divide the job's 4 PEs"),
        ("--sliced --group-size 4", "--group-size is 4, which does not divide the job's 2 PEs"),
        ("--sliced --group-size 0", '"0"'),
        ("--group-size 2", "--group-size 2 needs --sliced"),
    ],
)
def test_bad_combinations_are_named(symfuse, flags, saying):
    symfuse.refuses(*SMALL, *flags.split(), saying=saying)
