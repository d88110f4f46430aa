import os
import re

from conftest import ROOT

TWO_SOCKETS = {"HWLOC_SYNTHETIC": "package:2 numa:1 l3:2 core:4 pu:2"}


def shares(symfuse, pes):
    return [(pe["numa_nodes"], pe["cpus"]) for pe in symfuse.json("info", "-n", pes, env=TWO_SOCKETS)["pes"]]


def test_pes_are_placed_by_numa_node_and_then_by_cache(symfuse):
    assert shares(symfuse, 1) == [("0-1", "0-31")]
    assert shares(symfuse, 2) == [("0", "0-15"), ("1", "16-31")]
    assert shares(symfuse, 3) == [("0", "0-7"), ("0", "8-15"), ("1", "16-31")]
    assert shares(symfuse, 16)[5] == ("0", "10-11")
    assert shares(symfuse, 40) == [("0", "0-15")] * 20 + [("1", "16-31")] * 20


def test_a_pe_that_spans_numa_nodes_is_told_the_way_out(symfuse):
    for nodes, pes, spans in [(1, 1, False), (2, 1, True), (2, 2, False), (2, 3, False), (4, 2, True), (4, 3, True)]:
        env = {"HWLOC_SYNTHETIC": f"package:{nodes} numa:1 core:4 pu:1"}
        info = symfuse.json("info", "-n", pes, env=env)
        assert info["pe_spans_numa_nodes"] is spans
        advice = [line for line in symfuse("info", "-n", pes, env=env)[0].splitlines() if "spans" in line]
        if (info["cpu_quota"] or nodes) >= nodes:
            assert len(advice) == int(spans)
            assert all(f"run {nodes} PEs, one for each node, with a sliced placement." in line for line in advice)


def test_a_pe_has_a_thread_for_each_core_within_the_quota(symfuse):
    info = symfuse.json("info", "-n", 2, env=TWO_SOCKETS)
    assert info["pes"][0]["threads"] == max(1, min(8, int((info["cpu_quota"] or 16) / 2)))


def test_the_affinity_mask_is_respected(symfuse):
    cpu = max(os.sched_getaffinity(0))
    info = symfuse.json("info", "-n", 2, preexec_fn=lambda: os.sched_setaffinity(0, {cpu}))
    assert [(pe["cpus"], pe["threads"]) for pe in info["pes"]] == [(str(cpu), 1)] * 2


def test_the_instruction_set_can_be_capped(symfuse):
    isas = symfuse.json("info")["isas"]
    best = [isa for isa in isas if isa != "amx"][-1]
    assert [symfuse.json("info", env={"SYMFUSE_ISA": isa})["isa"] for isa in ["auto", *isas]] == [best, *isas]
    symfuse.refuses("info", env={"SYMFUSE_ISA": "sse"}, saying='SYMFUSE_ISA is "sse"')


def test_settings_stay_text_and_secrets_stay_hidden(symfuse):
    env = {"SYMFUSE_TOKEN": "hunter2", "SYMFUSE_RENDEZVOUS": 'a"{}\\'}
    assert symfuse.json("info", env=env)["settings"]["SYMFUSE_RENDEZVOUS"]["value"] == 'a"{}\\'
    assert "hunter2" not in symfuse("info", env=env)[0] + symfuse("info", "--json", env=env)[0]


def test_the_manual_lists_every_setting_and_flag(symfuse):
    manual = (ROOT / "docs/cli.md").read_text()
    for name, setting in symfuse.json("info")["settings"].items():
        assert f"| `{name}` | {setting['default']} | {setting['description']} |" in manual
    for subcommand in re.findall(r"^  ([a-z][\w-]+)  ", symfuse("--help")[0].partition("Subcommands:")[2], re.M):
        for flag in set(re.findall(r"--[a-z][\w-]+", symfuse(subcommand, "--help")[0])):
            assert f"`{flag}" in manual


def test_help_and_version(symfuse):
    assert "symfuse run -n 4" in symfuse("--help")[0]
    assert "Usage" in symfuse(status=2)[1]
    assert re.fullmatch(r"symfuse \d+\.\d+\.\d+\n", symfuse("--version")[0])
    symfuse.refuses("mode", saying="mode")
