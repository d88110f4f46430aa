"""A relay on loopback stands between two PEs of a job, and meddles with their bytes."""

import itertools
import re
import socket
import struct
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import numpy as np
import pytest

import symfuse

# How a PE tells the others where it listens: 127.0.0.1 within IPv6, no scope, and the port.
ENDPOINT = re.compile(rb"(\x00{10}\xff\xff\x7f\x00\x00\x01\x00{4})(.{4})", re.DOTALL)
WORDS = 1 << 18


def gather_megabytes(world):
    for _ in range(4):
        gathered = world.all_gather(np.full(WORDS, world.pe + 1, np.int32))
        np.testing.assert_array_equal(gathered, np.repeat(np.arange(1, world.size + 1), WORDS))


class Job:
    """Its PEs are threads. The last one calls the others, at the ports that `divert` makes of their own."""

    def __init__(self, divert, pes=2, threads=1, timeout=60):
        self.divert, self.pes = divert, pes
        self.options = {"pes": pes, "threads": threads, "timeout": timeout, "transport": "tls", "bind": False}
        self.parts, self.barrier = [b""] * pes, threading.Barrier(pes, timeout=60)

    def all_gather(self, pe, mine):
        self.parts[pe] = mine
        self.barrier.wait()
        parts = list(self.parts)
        self.barrier.wait()
        if pe < self.pes - 1 or not all(found := [ENDPOINT.fullmatch(part) for part in parts]):
            return parts
        ports = self.divert([struct.unpack("=I", each[2])[0] for each in found])
        return [each[1] + struct.pack("=I", port) for each, port in zip(found, ports, strict=True)]

    def run_pe(self, pe, body):
        try:
            with symfuse.init(pe=pe, all_gather=lambda mine: self.all_gather(pe, mine), **self.options) as world:
                body(world)
        except symfuse.Error as error:
            return str(error)
        return "right"

    def run(self, body=gather_megabytes):
        with ThreadPoolExecutor(self.pes) as pool:
            return list(pool.map(self.run_pe, range(self.pes), [body] * self.pes))


def records_from(connection):
    with connection.makefile("rb") as stream:
        while len(head := stream.read(5)) == 5:
            yield head + stream.read(int.from_bytes(head[3:], "big"))


def pass_on(records, target):
    with suppress(OSError):
        for record in records:
            target.sendall(record)
    with suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def relay():
    """Makes a `divert`. The records of the last lane to PE 0 pass through `meddle`."""

    def serve(listener, port, meddle, lanes):
        for lane in itertools.count():  # Until the listener is shut. A caller that is dropped calls again.
            caller = sockets.enter_context(listener.accept()[0])
            callee = sockets.enter_context(socket.create_connection(("127.0.0.1", port)))
            records = records_from(caller)
            pool.submit(pass_on, meddle(records, port) if lane == lanes - 1 else records, callee)
            pool.submit(pass_on, records_from(callee), caller)

    def divert(ports, meddle, lanes):
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        listeners.callback(listener.shutdown, socket.SHUT_RDWR)
        pool.submit(serve, listener, ports[0], meddle, lanes)
        return [listener.getsockname()[1], *ports[1:]]

    with ExitStack() as sockets, ThreadPoolExecutor(16) as pool, ExitStack() as listeners:
        yield lambda meddle, lanes=1: lambda ports: divert(ports, meddle, lanes)


MEDDLING = {
    "changed": lambda record: [record[:99] + bytes([record[99] ^ 1]) + record[100:]],
    "replayed": lambda record: [record, record],
    "dropped": lambda _record: [],
    "garbage": lambda record: [b"GET / HTTP/1.1\r\n\r\n", record],
}


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("meddling", MEDDLING)
def test_a_record_that_is_meddled_with_fails_the_job_by_name(relay, meddling, lanes):
    def meddle(records, _port):
        for number, record in enumerate(records):
            yield from MEDDLING[meddling](record) if number == 12 else [record]

    first, second = Job(relay(meddle, lanes), threads=lanes).run()
    assert "bytes between PE 1 and PE 0 were changed or replayed" in first
    assert "PE 0" in second


def test_a_put_that_a_broken_link_has_lost_is_not_confirmed(relay):
    is_connected, is_over = threading.Event(), threading.Barrier(2, timeout=60)

    def put_then_quiet(world):
        word = world.alloc(1, np.int32)
        is_over.wait()  # No message of the start is under way any more.
        try:
            if world.pe == 1:
                is_connected.set()
                world.put(word, np.ones(1, np.int32), 0)
                world.quiet()
        finally:
            is_over.wait()

    def until_connected(records, _port):
        return itertools.takewhile(lambda _record: not is_connected.is_set(), records)

    assert "quiet: PE 0 died, or the link to it broke" in Job(relay(until_connected)).run(put_then_quiet)[1]


def test_strangers_neither_join_nor_stall_the_start(relay):
    def meddle(records, port):
        hello = next(records)
        for words in [b""] * 300 + [b"GET / HTTP/1.1\r\n\r\n", hello[:50], hello, hello + b"\x17\x03\x03\x00\x01x"]:
            strangers.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(words)
        yield hello
        yield from records

    with ExitStack() as strangers:
        assert Job(relay(meddle)).run() == ["right", "right"]


def test_a_flood_of_replays_does_not_push_out_a_caller_who_has_been_answered(relay):
    def meddle(records, port):
        hello = next(records)
        yield hello
        reply = next(records)
        for _ in range(400):
            stranger = strangers.enter_context(socket.create_connection(("127.0.0.1", port)))
            stranger.sendall(hello)
            answers.append(stranger.recv(1))
        yield reply
        yield from records

    answers = []
    with ExitStack() as strangers:
        assert Job(relay(meddle)).run() == ["right", "right"]
    assert set(answers) == {b""}


def test_a_pe_that_gets_a_call_for_another_does_not_take_it():
    outcomes = Job(lambda ports: [ports[1], ports[0], ports[2]], pes=3, timeout=2).run()
    assert all("PE 0: no connection with PE 2 came about in 1 s" in outcome for outcome in outcomes)


def test_a_pe_of_another_job_is_turned_away_and_harms_nothing(relay):
    def after_other_job(records, port):
        outcomes.extend(Job(lambda own: [port, own[1]]).run())
        yield from records

    outcomes = []
    assert Job(relay(after_other_job)).run() == ["right", "right"]
    assert ["has another key" in outcome for outcome in outcomes] == [True, True]
