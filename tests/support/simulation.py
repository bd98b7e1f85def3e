"""The real dispatcher, scheduler, output processor and Redis script, on a seeded network and clock.

Besides lost messages, crashes and rollbacks, it has slow stages, huge requests, a Redis that fills up, and
workers whose bits differ.

Many seeds: python -m tests.support.simulation [FIRST] END
"""

import heapq
import json
import logging
import random
import sys
import tempfile
from collections import Counter, deque
from dataclasses import replace
from itertools import count
from pathlib import Path
from unittest.mock import patch

from broker.dispatcher import Dispatcher
from detokenizer.output_processor import OutputProcessor
from gpu_workers.engine.engine import Engine
from gpu_workers.engine.scheduler import SchedulerConfig
from gpu_workers.sampling.interface import SamplerOutput
from gpu_workers.worker import Worker
from tests.support.processes import RedisServer
from tests.support.toy_model import POISON, Crash, ToyRunner, ToyVocabulary
from tokenline.errors import Unavailable
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.request import Job, Request, SamplingParams
from tokenline.runtime.settings import Settings
from tokenline.store import operations as op
from tokenline.store.connection import Store

TICK = 0.1
SETTINGS = Settings(stall_timeout=6, redis_memory=1 << 20)
# Small, so that a request that is huge beside them is still quick to simulate.
UNITS_PER_APPEND = 48
THROTTLE_ABOVE = 24
TOKENS_PER_PAGE = 50
LONG_PIECE = 98
# A ToyRunner's logprobs are multiples of 1/8, and with this added they are not.
OTHER_BITS = 1 / 128
ROLES = ["tokenizer", "worker", "worker", "detokenizer", "detokenizer"]


def status_of(role, numerics="toy"):
    status = wire.StageStatus(role, pid=0, host="host", tokenizer_fingerprint="tokenizer")
    if role != "worker":
        return status
    worker = wire.WorkerStatus(
        backend="toy",
        numerics=numerics,
        deterministic=True,
        ranks=(),
        max_sequence_tokens=100,
        max_batch_size=4,
        kv_tokens=100,
    )
    return replace(status, weights_fingerprint="weights", worker=worker)


class VocabularyWithALongPiece(ToyVocabulary):
    def piece(self, token):
        return b"x" * 8000 if token == LONG_PIECE else super().piece(token)


class OtherBitsRunner(ToyRunner):
    """Its logprobs differ from a ToyRunner's, enough to change a search now and then."""

    def __call__(self, batch, sampler_inputs):
        return [self._perturb(output) for output in super().__call__(batch, sampler_inputs)]

    def _perturb(self, output):
        candidates = [(token, logprob - token / 16) for token, logprob in output.top_logprobs]
        return SamplerOutput(output.token_id, output.logprob - OTHER_BITS * (1 + output.token_id), candidates)


class Process:
    """What a stage's loop and its link do, less the waiting."""

    def __init__(self, world, role):
        self.world = world
        self.role = role
        self.identity = f"{role}-{next(world.serials)}"
        has_other_bits = world.is_mixed and role == "worker" and world.rng.random() < 0.5
        self.status = status_of(role, "other" if has_other_bits else "toy")
        self.received = []
        self.epoch = 0
        self.next_heartbeat_at = 0
        self.asleep_until = world.now + world.rng.random() * world.chaos
        self.held = {}
        self.progress = {}
        # A slow stage does its work only at some turns, but sends its heartbeats.
        self.speed = 0.2 if world.chance(0.15) else 1
        if role == "worker":
            config = SchedulerConfig(
                num_blocks=7,
                max_model_len=100,
                max_num_batched_tokens=24,
                max_num_seqs=4,
                plain_prefill_depth=16,
            )
            self.logic = Worker(Engine(config, OtherBitsRunner() if has_other_bits else ToyRunner(), None))
            self.held = self.logic.detokenizers
            self.progress = self.logic.progress
        elif role == "detokenizer":
            self.logic = OutputProcessor({"": VocabularyWithALongPiece()})
            self.held = self.logic.attempts

    def send(self, to, message):
        self.world.post(self.identity, to, message)

    def turn(self):
        if self.world.now >= self.next_heartbeat_at:
            self.next_heartbeat_at = self.world.now + wire.HEARTBEAT_SECONDS
            self.send(
                wire.BROKER, wire.Heartbeat(self.status, tuple(self.held), self.epoch, dict(self.progress))
            )
        if self.world.chaos and self.world.rng.random() > self.speed:
            return
        received, self.received = self.received, []
        for _, message in received:
            if isinstance(message, wire.Welcome):
                self.epoch = message.epoch
            if isinstance(message, wire.Tokenize):
                request = message.request
                job = Job(
                    request.prompts,
                    (request.max_tokens,) * len(request.prompts),
                    request.sampling,
                    tenant=request.tenant,
                )
                self.send(wire.BROKER, wire.Tokenized(message.attempt, job))
            elif self.role != "tokenizer":
                self.logic.receive(message)
        if self.role == "tokenizer":
            return
        if self.role == "worker" and self.held:
            self.logic.step()
            if self.world.is_mixed and self.world.crashes < 8 and self.world.rng.random() < 0.1:
                raise Crash
        elif self.role == "detokenizer":
            self._write_to_redis()
        for addressed in self.logic.outbox:
            self.world.maybe_crash()
            self.send(*addressed)
        self.logic.outbox.clear()

    def _write_to_redis(self):
        append = self.logic.take_append()
        if not (append or self.status.store_error):
            return
        result = self.world.run(append or op.Probe())
        has_failed = isinstance(result, Unavailable)
        self.status = replace(self.status, store_error=result.message if has_failed else "")
        if append:
            assert sum(len(entry.events) for entry in append.entries) <= 2 * UNITS_PER_APPEND
            self.logic.on_append_result(append, [False] * len(append.entries) if has_failed else result)


class CountingDispatcher(Dispatcher):
    """To the broker, a process that stays silent has crashed too."""

    def remove_peer(self, identity, crashed=True):
        if identity in self.peers.by_identity:
            self.world.lost_peers += 1
        super().remove_peer(identity, crashed)


class Broker:
    identity = wire.BROKER
    role = "broker"

    def __init__(self, world):
        self.world = world
        self.received = []
        self.results = deque()
        self.asleep_until = world.now + world.rng.random() * world.chaos
        self.logic = CountingDispatcher(SETTINGS, status_of("broker"), lambda: f"token-{next(world.serials)}")
        self.logic.world = world

    def turn(self):
        world = self.world
        logic = self.logic
        received, self.received = self.received, []
        for sender, message in received:
            logic.receive(sender, message, world.now)
        for _ in range(world.rng.randint(1, 4)):
            while self.results and not world.chance(0.2):
                logic.on_store_result(*self.results.popleft(), world.now)
            logic.advance(world.now)
            while logic.operations and not world.chance(0.2):
                operation = logic.operations.pop(0)
                self.results.append((operation, world.run(operation)))
                world.maybe_crash()
        while logic.outbox:
            to, message = logic.outbox.pop(0)
            if to in world.processes:
                world.post(wire.BROKER, to, message)
            else:
                logic.remove_peer(to)


class World:
    def __init__(self, redis, seed, chaos, is_mixed):
        self.redis = redis.client
        self.is_mixed = is_mixed
        self.rng = random.Random(seed)
        # Scales the probability of every fault.
        self.chaos = chaos
        self.redis.flushall()
        self.now = 1000.0
        self.serials = count()
        self.store = Store(redis.url, lambda: int(self.now * 1000))
        self.network = []
        self.processes = {}
        self.crashes = 0
        self.lost_peers = 0
        # Ticks for which Redis has yet to stay at its maxmemory, or without room on its disk.
        self.ticks_at_maxmemory = 0
        self.ticks_with_full_disk = 0
        self.was_at_maxmemory = False
        for role in ["broker", *ROLES]:
            self.spawn(role)

    def spawn(self, role):
        process = Broker(self) if role == "broker" else Process(self, role)
        self.processes[process.identity] = process

    def chance(self, probability):
        return self.rng.random() < probability * self.chaos

    def maybe_crash(self):
        if self.chance(0.01):
            raise Crash

    def post(self, sender, to, message):
        if self.chance(0.04):
            return
        copies = 2 if self.chance(0.04) else 1
        for _ in range(copies):
            delay = self.rng.random() * 2 if self.chance(0.04) else 0
            heapq.heappush(self.network, (self.now + delay, next(self.serials), sender, to, message))

    def run(self, operation):
        """A failure may come before Redis has run the operation, or after."""
        if self.chance(0.02) or self.ticks_with_full_disk:
            return Unavailable("refused")
        result = self.store.run(operation)
        return Unavailable("timed out") if self.chance(0.02) else result

    def tick(self):
        self.now += TICK
        self._fill_or_free_redis()
        for process in self.rng.sample(list(self.processes.values()), len(self.processes)):
            while self.network and self.network[0][0] <= self.now:
                *_, sender, to, message = heapq.heappop(self.network)
                if to in self.processes:
                    self.processes[to].received.append((sender, message))
            if self.chance(0.003):
                process.asleep_until = self.now + 5 * self.rng.random()
            try:
                if self.chance(0.004):
                    raise Crash
                if self.now >= process.asleep_until:
                    process.turn()
            except Crash:
                self.crashes += 1
                del self.processes[process.identity]
                self.spawn(process.role)

    def _fill_or_free_redis(self):
        self.ticks_with_full_disk = 15 if self.chance(0.003) else max(0, self.ticks_with_full_disk - 1)
        if self.ticks_at_maxmemory:
            self.ticks_at_maxmemory -= 1
            if not self.ticks_at_maxmemory:
                self.redis.config_set("maxmemory", 0)
        elif self.chance(0.001):
            self.was_at_maxmemory = True
            self.ticks_at_maxmemory = 5
            self.redis.config_set("maxmemory", 1)

    def snapshot(self):
        return {key: self.redis.dump(key) for key in self.redis.scan_iter()}

    def roll_back(self, snapshot):
        self.redis.flushall()
        for key, value in snapshot.items():
            self.redis.restore(key, 0, value)


def random_requests(rng):
    def prompt():
        return (3,) * rng.choice([0, 20]) + tuple(rng.choices(range(11), k=rng.randint(1, 20)))

    def sampling():
        stops = {"stop": rng.choice([(), ("abb", "🙂")]), "stop_token_ids": rng.choice([(), (0,)])}
        mode = rng.choice([{}, {}, {}, {"echo": True}, {"best_of": 4}, {"beam_width": 3}])
        if not mode and len(stops["stop"]) == len(stops["stop_token_ids"]):
            mode = {"prompt_logprobs": 1, "return_token_ids": True}
        return SamplingParams(seed=rng.randrange(99), n=rng.choice([1, 1, 3]), **stops, **mode)

    return {
        f"r{index}": Request(
            tuple(prompt() for _ in range(rng.choice([1, 1, 2]))),
            sampling(),
            max_tokens=rng.randint(1, 20),
            priority=rng.randrange(2),
            tenant=rng.choice("ab"),
        )
        for index in range(rng.randint(2, 5))
    }


def huge_requests(rng):
    """One with many times the sequences that a worker holds, and one that outgrows the memory budget."""
    prompts = tuple((index % 11,) * rng.randint(1, 9) for index in range(12))
    sampling = SamplingParams(
        seed=rng.randrange(99), **rng.choice([{"n": 2}, {"echo": True}, {"best_of": 2}])
    )
    return {
        "huge": Request(prompts, sampling, max_tokens=20, tenant="a"),
        "outgrowing": Request(((LONG_PIECE,) * 60,), SamplingParams(echo=True), max_tokens=1, tenant="b"),
    }


def comparable_event(data):
    """Without the cached tokens, which vary with the schedule."""
    event = json.loads(data)
    if event["type"] == "done":
        details = event["usage"].pop("prompt_tokens_details")
        assert details["cached_tokens"] <= event["usage"]["prompt_tokens"]
    return event


def play(redis, seed, requests, chaos, is_mixed=False):
    """Returns the world, the final logs, what readers saw on the way, and what was cancelled."""
    world = World(redis, seed, chaos, is_mixed)
    rng = world.rng
    seen = {name: [] for name in requests}
    cancelled = set()
    snapshot = None
    for name, request in requests.items():
        create = op.Create(
            id=name,
            request=codec.to_json(request),
            queue_class="interactive",
            priority=request.priority,
            timeout=None,
            retention=10**8,
            pause_after=1500,
            max_queue=99,
            tenant=request.tenant,
            max_tenant_requests=99,
            memory_budget=SETTINGS.redis_memory,
        )
        world.store.run(create)
        world.post("gateway", wire.BROKER, wire.Submit(name))
    reader_returns_at = dict.fromkeys(requests, 0)
    for tick in range(3000):
        if tick == 60:
            world.chaos = 0
        world.tick()
        if world.chance(0.03) and not world.ticks_at_maxmemory:
            if snapshot:
                world.roll_back(snapshot)
                snapshot = None
            else:
                snapshot = world.snapshot()
        if world.chance(0.005):
            name = rng.choice(list(requests))
            cancelled.add(name)
            world.store.run(op.End(name))
        if world.chance(0.02):
            reader_returns_at[rng.choice(list(requests))] = tick + rng.randint(10, 40)
        if tick % 5:
            continue
        assert world.store.run(op.Count({})).memory_used <= SETTINGS.redis_memory, f"seed {seed}"
        reading = [name for name in requests if reader_returns_at[name] <= tick]
        records = world.store.run(op.Renew(reading, 99, 99))
        for name, record in zip(reading, records, strict=True):
            if record.event_count > len(seen[name]):
                seen[name] += world.store.run(op.Read(name, len(seen[name]) + 1, 999)).events
        holding = world.processes[wire.BROKER].logic.requests or any(
            getattr(process, "held", None) for process in world.processes.values()
        )
        is_quiet = not (holding or world.ticks_at_maxmemory)
        if is_quiet and sum(record.state in op.ENDED_STATES for record in records) == len(requests):
            break
    else:
        raise AssertionError(f"seed {seed}: something never ended")

    endings = Counter(entry["id"] for _, entry in world.redis.xrange("tokenline:finished"))
    assert endings == Counter(list(requests)), f"seed {seed}: not one ending each"
    logs = {}
    for name in requests:
        entries = world.redis.xrange(f"tokenline:events:{name}")
        assert [number for number, _ in entries] == [f"{n + 1}-0" for n in range(len(entries))], (
            f"seed {seed}"
        )
        logs[name] = [comparable_event(entry["data"]) for _, entry in entries]
    return (
        world,
        logs,
        {name: list(map(comparable_event, events)) for name, events in seen.items()},
        cancelled,
    )


@patch("broker.resume.TOKENS_PER_PAGE", TOKENS_PER_PAGE)
@patch.multiple(
    "detokenizer.output_processor",
    MAX_UNITS_PER_APPEND=UNITS_PER_APPEND,
    THROTTLE_ABOVE=THROTTLE_ABOVE,
    _MIN_UNITS_PER_ATTEMPT=2,
    _UNTHROTTLE_BELOW=THROTTLE_ABOVE // 4,
)
def check(redis, seed):
    rng = random.Random(seed)
    requests = random_requests(rng)
    if seed % 3 == 1:
        requests |= huge_requests(rng)
    _, expected, _, _ = play(redis, seed, requests, chaos=0)
    if outgrown := expected.pop("outgrowing", None):
        assert outgrown[-1]["error"]["code"] == "storage_exhausted", f"seed {seed}"
    assert all(log[-1].get("state") == "completed" for log in expected.values()), f"seed {seed}"
    poisoned = seed % 4 == 0
    if poisoned:
        requests["poison"] = Request(((POISON,),), max_tokens=1)
    # With no chaos, only the poisoned request may fail. With chaos, three crashes can fail any request.
    chaos = 0 if seed % 8 == 0 else rng.choice([0.3, 1, 2])
    world, logs, seen, cancelled = play(redis, seed, requests, chaos)
    errors_of_a_full_redis = ("storage_exhausted", "overloaded") if world.was_at_maxmemory else ()
    if poisoned and "poison" not in cancelled:
        assert logs["poison"][-1]["error"]["code"] in ("request_crashed", *errors_of_a_full_redis), (
            f"seed {seed}"
        )
    for name, unbroken in expected.items():
        *body, last = logs[name]
        assert body == unbroken[: len(body)], f"seed {seed}: {name} differs from the unbroken run"
        # What a reader was given before Redis lost its tail must come back the same.
        for event, wanted in zip(seen[name], unbroken, strict=False):
            assert event == wanted or event["type"] in ("done", "error"), f"seed {seed}: a reader saw {event}"
        if last["type"] == "error":
            was_crashed = last["error"]["code"] == "request_crashed" and chaos and world.lost_peers >= 3
            assert was_crashed or last["error"]["code"] in errors_of_a_full_redis, f"seed {seed}"
        elif last["state"] == "cancelled":
            assert name in cancelled, f"seed {seed}"
        else:
            assert logs[name] == unbroken, f"seed {seed}: {name} was cut short"
    end_states = Counter(log[-1].get("state", "failed") for name, log in logs.items() if name in expected)
    return end_states + Counter(crashes=world.crashes, at_maxmemory=world.was_at_maxmemory)


@patch("broker.resume.TOKENS_PER_PAGE", TOKENS_PER_PAGE)
@patch.multiple("detokenizer.output_processor", MAX_UNITS_PER_APPEND=6, _MIN_UNITS_PER_ATTEMPT=2)
def check_mixed_numerics(redis, seed):
    """A log tells of each move from the numerics that it named. A finished search has one worker's tokens."""
    requests = random_requests(random.Random(seed))

    def tokens(log):
        """A choice's last token is left out, since nothing follows from it."""
        beams = [[(beam["parent"], beam["token_id"]) for beam in event.get("beams", ())] for event in log]
        return beams, [
            (event.get("choice"), event.get("finish_reason") or event.get("token_id")) for event in log
        ]

    unbroken = [play(redis, seed, requests, chaos=0)[1]]
    with patch(f"{__name__}.ToyRunner", OtherBitsRunner):
        unbroken.append(play(redis, seed, requests, chaos=0)[1])
    _, logs, _, _ = play(redis, seed, requests, chaos=0.3, is_mixed=True)
    totals = Counter()
    toy_fingerprint = unbroken[0]["r0"][0]["fingerprint"]
    for name, log in logs.items():
        # With no fingerprint, it may begin on either.
        numerics = {toy_fingerprint: "toy", None: None}.get(log[0].get("fingerprint"), "other")
        for event in log:
            if change := event.get("numerics_changed"):
                assert (numerics or change["from"]) == change["from"] != change["to"], f"seed {seed}"
                numerics = change["to"]
                totals["moves"] += 1
            if event.get("logprob") is not None and requests[name].sampling.beam_width == 1:
                actual = "other" if event["logprob"] % (1 / 8) else "toy"
                numerics = numerics or actual
                assert numerics == actual, f"seed {seed}: {name} moved and did not say so"
        if log[-1].get("state") == "completed":
            assert tokens(log) in [tokens(each[name]) for each in unbroken], f"seed {seed}: {name} is spliced"
        elif log[-1].get("error", {}).get("code") == "model_changed":
            assert requests[name].sampling.reruns, f"seed {seed}"
            totals["reruns_that_differed"] += 1
    return totals


if __name__ == "__main__":
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, RedisServer(Path(folder)) as server:
        print(dict(sum((check(server, seed) for seed in range(*map(int, sys.argv[1:]))), Counter())))
