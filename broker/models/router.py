"""Finds the stages that can take a request now, or the reason why none ever will."""

from dataclasses import replace
from typing import NamedTuple

from broker.models.changes import ModelChanges
from broker.models.registry import ModelRegistry, VersionWorkers
from broker.models.text_models import TextNeed
from broker.peers import Peer, least_loaded
from broker.request_state import Route
from tokenline.errors import ModelChanged, TokenlineError, Unavailable
from tokenline.protocol.messages import Addressed, TokenizerCall, TokenizerResult


class Placement(NamedTuple):
    version: str
    workers: VersionWorkers
    text: TextNeed
    # Those that are available and have the model: tokenizers, or once the request is accepted, detokenizers.
    text_stages: list[Peer]


class Router:
    def __init__(self, registry: ModelRegistry, changes: ModelChanges) -> None:
        self._registry = registry
        self._changes = changes

    def place(self, route: Route) -> Placement | TokenlineError | None:
        """None if it has to wait."""
        registry = self._registry
        if not registry.keeper.is_loaded:
            return None
        model = registry.table.models.get(route.queue)
        if route.fingerprint:
            version = registry.version_for(route.fingerprint)
        elif model is None:
            return registry.table.not_found(route.queue)
        elif self.is_draining(route.queue):
            return None
        else:
            version = model.version
        text = registry.text_need(route.queue, version)
        # Even tokenizing needs a worker, for its limits and its fingerprint.
        if not (text and registry.workers_of(version)):
            return self._why_never(route, version)
        stages = registry.peers.available("detokenizer" if route.fingerprint else "tokenizer")
        errors = text.errors_on(stages)
        if errors and len(errors) == len(stages):
            return Unavailable(errors[0])
        loaded = text.loaded_on(stages)
        return Placement(version, registry.by_version[version], text, loaded) if loaded else None

    def is_draining(self, key: str) -> bool:
        trial = self._changes.trial
        return trial is not None and trial.change.key == key and trial.phase != "beside"

    def launch_error(self, version: str, counting_memory: bool = True) -> str:
        """Empty unless every launcher that has tried to start it has failed."""
        launchers = self._registry.peers.with_role("launcher")
        launches = [
            launch
            for each in launchers
            for launch in each.status.launches
            if self._registry.is_launch_of(version, launch)
        ]
        have_failed = [
            launch.error and (counting_memory or not launch.is_out_of_memory) for launch in launches
        ]
        return launches[0].error if launches and all(have_failed) else ""

    def _why_never(self, route: Route, version: str) -> TokenlineError | None:
        registry = self._registry
        model = registry.table.models.get(route.queue)
        if not route.fingerprint or (model and model.version == version):
            return None
        if version in registry.catalog.versions:
            error = self.launch_error(version, counting_memory=False)
            return (
                ModelChanged(f"The version that the request began on cannot be loaded again. {error}")
                if error
                else None
            )
        # A broker that died before it saved a change may have accepted requests for the new version.
        is_undecided = any(change.key == route.queue for change in registry.keeper.pending.values())
        if is_undecided or (model and not registry.workers_of(model.version)):
            return None
        return ModelChanged("The server's model changed before the request could finish.")


def route_call(call: TokenizerCall, registry: ModelRegistry) -> list[Addressed]:
    """To a tokenizer that has the model, if one is up. It needs no worker."""
    target, tokenizers = registry.table.targets.get(call.model), registry.peers.available("tokenizer")
    if target is None:
        error = registry.table.not_found(call.model).to_record()
        return [(call.gateway, TokenizerResult(call.call_id, error=error))]
    # Until the default model's first worker has joined, there is only the stage's own.
    text = registry.text_need(target.queue, target.version) if target.version else None
    if not (loaded := text.loaded_on(tokenizers) if text else tokenizers):
        return []
    tokenizer = least_loaded(loaded)
    return [(tokenizer.identity, replace(call, text_model=text.id_on(tokenizer) if text else ""))]
