"""The real dispatcher and Redis script under seeded changes of models, with lost messages and crashes.

The other stages are played here. A source is named after the weights that it holds.
"""

import random
from dataclasses import replace
from itertools import count

import pytest

from broker.dispatcher import Dispatcher
from tests.support.simulation import status_of
from tokenline.protocol import codec
from tokenline.protocol import messages as wire
from tokenline.protocol.models import (
    DEFAULT_LAUNCH,
    ChangeResult,
    Launch,
    LaunchStatus,
    ModelChange,
    TextModelStatus,
)
from tokenline.protocol.request import Job, Request, SamplingParams
from tokenline.runtime.settings import Settings
from tokenline.store import operations as op
from tokenline.store.model_operations import AddChange, ReadChange

SETTINGS = Settings(model="w0", admin_key="key")
OWN_NAMES = {"model": "w0", "model_names": ("w0",)}
TICKS_PER_REQUEST = 12
TICKS_TO_LOAD = 4


class World:
    def __init__(self, store, seed):
        self.store, self.rng, self.ids = store, random.Random(seed), map(str, count())
        # How many versions fit in memory.
        self.room = 2 if seed % 3 == 0 else 99
        self.chaos, self.epoch, self.tick_count = 1, 0, 0
        self.launches = {DEFAULT_LAUNCH: Launch(DEFAULT_LAUNCH)}
        # By launch id: the tick at which it has loaded, its worker's identity, and its failure.
        self.loaded_at, self.identities, self.failures = {DEFAULT_LAUNCH: 0}, {}, {}
        self.text_models = {"tokenizer": {}, "detokenizer": {}}
        # By attempt: its assignment, and the tick at which it ends.
        self.running = {}
        self.requests, self.changes, self.readers = [], [], set()
        self.restart_broker()

    @property
    def now(self):
        return self.store.now / 1000

    def chance(self, probability):
        return self.rng.random() < probability * self.chaos

    def restart_broker(self):
        self.broker = Dispatcher(SETTINGS, status_of("broker"), lambda: next(self.ids))

    def send(self, sender, message):
        if not self.chance(0.05):
            self.broker.receive(sender, message, self.now)

    def worker_status(self, launch):
        status = status_of("worker")
        source = launch.model.source if launch.model else "w0"
        worker = replace(status.worker, launch_id=launch.id, is_stored=source != "w3")
        tokenizer = "other" if source == "w2" else "tokenizer"
        return replace(
            status, tokenizer_fingerprint=tokenizer, weights_fingerprint=source, worker=worker, **OWN_NAMES
        )

    def act_as_users(self):
        rng, table = self.rng, self.broker.models.registry.table
        if self.chance(0.5) and table.targets:
            target, request_id = rng.choice(list(table.targets.values())), next(self.ids)
            request = codec.to_json(Request(((1,),)))
            self.store.create(
                request_id,
                request=request,
                max_queue=999,
                pause_after=1000,
                model=target.key,
                queue=target.queue,
            )
            self.requests.append(request_id)
        if self.requests and self.chance(0.4):
            self.readers ^= {rng.choice(self.requests)}
        if self.chance(0.05):
            key = rng.choice(["", "", "second"])
            change = rng.choice(
                [
                    *[
                        ModelChange(
                            next(self.ids), key, "put_model", rng.choice(["w0", "w1", "w2", "w3", "bad"])
                        )
                    ]
                    * 4,
                    ModelChange(next(self.ids), "adapter", "put_adapter", rng.choice("ab")),
                    ModelChange(next(self.ids), rng.choice(["second", "adapter"]), "delete"),
                ]
            )
            self.store.run(AddChange(change.id, codec.to_json(change), 64))
            self.changes.append(change)
        self.store.run(op.Renew(sorted(self.readers), 999, 999))

    def act_as_stages(self):
        for launch in self.launches.values():
            if launch.id in self.identities and self.chance(0.01):
                del self.identities[launch.id]
                self.loaded_at[launch.id] = self.tick_count + TICKS_TO_LOAD
            if launch.id not in self.identities and self.tick_count >= self.loaded_at[launch.id]:
                self.load(launch)
        for attempt, (assignment, ends_at) in list(self.running.items()):
            if assignment.worker not in self.identities.values():
                del self.running[attempt]
            elif self.tick_count >= ends_at:
                del self.running[attempt]
                entry = op.Entry(assignment.request_id, attempt, assignment.next_event, [], 0, "completed")
                self.send("detokenizer", wire.Released(attempt, *self.store.run(op.Append([entry]))))
        self.send_heartbeats()

    def load(self, launch):
        if len(self.identities) >= self.room:
            self.failures[launch.id] = ("no memory", True)
        elif launch.model and launch.model.source == "bad":
            self.failures[launch.id] = ("bad", False)
        elif not (launch.is_trial and launch.id in self.failures):
            self.failures.pop(launch.id, None)
            self.identities[launch.id] = f"worker-{next(self.ids)}"

    def send_heartbeats(self):
        for launch_id, identity in self.identities.items():
            held = tuple(attempt for attempt, (each, _) in self.running.items() if each.worker == identity)
            self.send(
                identity, wire.Heartbeat(self.worker_status(self.launches[launch_id]), held, self.epoch)
            )
        for role, loaded in self.text_models.items():
            held = tuple(self.running) if role == "detokenizer" else ()
            self.send(role, wire.Heartbeat(replace(status_of(role), text_models=loaded), held, self.epoch))
        launches = tuple(
            LaunchStatus(each.id, 1, each.version, *self.failures.get(each.id, ()))
            for each in self.launches.values()
        )
        self.send(
            "launcher",
            wire.Heartbeat(wire.StageStatus("launcher", 0, "host", launches=launches, **OWN_NAMES), (), 0),
        )

    def deliver(self, to, message):
        match message:
            case wire.Welcome(plan=plan) if plan:
                self.follow(plan)
            case wire.Welcome(epoch, text_models=wanted) if wanted is not None:
                self.epoch = epoch
                self.text_models[to] = self.text_models[to] | {each.id: TextModelStatus() for each in wanted}
            case wire.Tokenize(attempt):
                self.send(to, wire.Tokenized(attempt, Job(((1,),), (1,), SamplingParams())))
            case wire.Assignment(attempt) if to == message.worker:
                accepted_for = self.store.redis.hget(f"tokenline:request:{message.request_id}", "fingerprint")
                assert message.fingerprint == accepted_for
                assert message.text_model == ("other" if accepted_for.startswith("other") else "")
                self.running[attempt] = message, self.tick_count + TICKS_PER_REQUEST
            case wire.Abort(attempt):
                self.running.pop(attempt, None)
            case wire.CheckAdapter(check_id, adapter):
                self.send(to, wire.AdapterChecked(check_id, adapter.source))

    def follow(self, plan):
        wanted = {launch.id: launch for launch in plan.launches}
        for launch_id in self.launches.keys() - wanted.keys():
            self.failures.pop(launch_id, None)
            if identity := self.identities.pop(launch_id, None):
                self.send(identity, wire.Goodbye())
        for launch_id in wanted.keys() - self.launches.keys():
            self.loaded_at[launch_id] = self.tick_count + TICKS_TO_LOAD
        self.launches = wanted

    def tick(self):
        self.tick_count += 1
        self.store.now += 250
        if self.chance(0.01):
            self.restart_broker()
        self.act_as_users()
        self.act_as_stages()
        for _ in range(8):
            broker = self.broker
            broker.advance(self.now)
            while broker.operations:
                operation = broker.operations.pop(0)
                broker.on_store_result(operation, self.store.run(operation), self.now)
            outbox, broker.outbox = broker.outbox, []
            for to, message in outbox:
                if to.startswith("worker") and to not in self.identities.values():
                    broker.remove_peer(to, crashed=False)
                elif not self.chance(0.05):
                    self.deliver(to, message)

    def is_settled(self):
        registry = self.broker.models.registry
        has_work = self.broker.requests or self.store.redis.exists(
            "tokenline:paused", "tokenline:model_changes"
        )
        return not (has_work or registry.retired_versions() or registry.keeper.pending)


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]
)
def test_every_request_ends_on_its_version_and_every_change_ends(store, seed):
    world = World(store, seed)
    for _ in range(200):
        world.tick()
    world.chaos, world.readers, world.room = 0, set(world.requests), 99
    for _ in range(600):
        world.tick()
        if world.tick_count > 230 and world.is_settled():
            break
    assert world.is_settled()
    for request_id in world.requests:
        if store.state(request_id) != "completed":
            # Only one whose name went before it was accepted may fail.
            assert store.error(request_id)["code"] == "model_not_found"
            assert store.redis.xlen(f"tokenline:events:{request_id}") == 1
    expected = {"": "w0"}
    for change in world.changes:
        result = codec.from_json(ChangeResult, store.run(ReadChange(change.id)).result)
        if change.action == "put_model" and not result.error:
            expected[change.key] = change.source
        elif change.action == "delete" and not result.error:
            expected.pop(change.key, None)
        assert change.source != "bad" or result.error
    world.restart_broker()
    for _ in range(20):
        world.tick()
    models = world.broker.models.registry.table.models
    assert {key: model.version.split("-")[1] for key, model in models.items()} == expected
    assert {world.worker_status(each).weights_fingerprint for each in world.launches.values()} == {
        *expected.values()
    }
    assert world.identities.keys() == world.launches.keys()
