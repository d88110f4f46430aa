import json
from collections import defaultdict

import pytest
from moe_files import MoeCase

TRACED = {"SYMFUSE_TRACE": "a trace.json"}


def read_trace(symfuse):
    """Returns the slices by (PE, thread name), having checked that each thread's nest, as Perfetto needs."""
    events = json.loads((symfuse.folder / "a trace.json").read_text())["traceEvents"]
    names = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices, open_until = defaultdict(list), defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        thread = event["pid"], event["tid"]
        start, end = round(event["ts"] * 1000), round(event["ts"] * 1000) + round(event["dur"] * 1000)
        open_until[thread] = [other for other in open_until[thread] if other > start]
        assert all(end <= other for other in open_until[thread])
        open_until[thread].append(end)
        slices[event["pid"], names[thread]].append(event)
    return slices


def test_one_file_shows_every_pe_and_thread(symfuse):
    symfuse("moe", "-M", 200, "-K", 1024, "-N", 1024, "--pes", 3, "--threads", 2, "--no-verify", env=TRACED)
    slices = read_trace(symfuse)
    for pe in range(3):
        assert {event["cat"] for event in slices[pe, "caller"]} == {"call", "compute", "transfer", "wait"}
        assert "gate and up" in {event["name"] for event in slices[pe, "worker"]}
    # The clocks agree: no PE leaves a call before every PE has entered it.
    calls = [[event for event in slices[pe, "caller"] if event["name"] == "moe"] for pe in range(3)]
    assert len(calls[0]) == 6
    for call in zip(*calls, strict=True):
        assert max(event["ts"] for event in call) < min(event["ts"] + event["dur"] for event in call)


@pytest.mark.parametrize("placement", [[], ["--sliced"]])
def test_the_events_of_a_call_name_the_layer_and_count_the_tokens(symfuse, placement):
    symfuse("moe", "-M", 37, "-K", 128, "-N", 256, "--repeat", 2, "--no-verify", *placement, env=TRACED)
    slices = read_trace(symfuse)
    for pe in range(2):
        events = [event for event in slices[pe, "caller"] if event["name"] in ("moe", "gate and up")]
        assert {event["name"] for event in events} == {"moe", "gate and up"}
        assert [event.get("args") for event in events] == [{"layer": "moe", "tokens": 37}] * len(events)
        barriers = [event for event in slices[pe, "caller"] if event["name"] == "barrier"]
        assert barriers
        assert not any("layer" in event.get("args", {}) for event in barriers)


def test_a_new_job_replaces_the_trace_and_shows_its_copy_engine(symfuse):
    symfuse("moe", "-K", 8, "-N", 8, "--pes", 3, env=TRACED)
    symfuse("allgather", env=TRACED)
    slices = read_trace(symfuse)
    assert {pe for pe, _ in slices} == {0, 1}
    assert {event["name"] for event in slices[1, "copy engine"]} == {"put_async"}


def test_a_failed_job_leaves_its_trace(symfuse, tmp_path):
    case = MoeCase()
    case.ids[0, 0, 0] = 99
    case.write(tmp_path)
    symfuse(*case.flags(), "--data", ".", env=TRACED, status=2)
    assert "moe" in {event["name"] for event in read_trace(symfuse)[1, "caller"]}
