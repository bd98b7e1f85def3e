"""Describes each model and adapter for the gateways."""

from collections import Counter
from dataclasses import replace

from broker.models.registry import ModelRegistry
from broker.models.router import Placement, Router
from broker.models.table import Target, public_version
from broker.request_state import Route
from tokenline.errors import TokenlineError
from tokenline.protocol.models import DEFAULT_MODEL, ModelCard
from tokenline.runtime.model_options import settings_for


def model_cards(registry: ModelRegistry, router: Router, num_queued: Counter[str]) -> tuple[ModelCard, ...]:
    placements = {key: router.place(Route(key)) for key in registry.table.models}
    cards = {
        key: _card(model, registry, router, placements[key], num_queued[key])
        for key, model in registry.table.models.items()
    }
    for key, target in registry.table.targets.items():
        if target.adapter:
            cards[key] = replace(
                cards[target.queue],
                key=key,
                names=target.names,
                source=target.adapter.source,
                base=target.queue,
                version=target.public_version,
                fingerprint=_fingerprint(target, placements[target.queue]),
                queued=0,
                old_versions={},
            )
    return tuple(cards.values())


def max_model_len(model: Target, registry: ModelRegistry) -> int | None:
    limits = [
        each.status.worker.max_sequence_tokens
        for each in registry.workers_of(model.version)
        if each.status.worker
    ]
    if limits and model.queue == DEFAULT_MODEL and not model.is_put and registry.settings.max_total_tokens:
        limits.append(registry.settings.max_total_tokens)
    return min(limits, default=None)


def max_input_tokens(model: Target, registry: ModelRegistry) -> int | None:
    if model.queue == DEFAULT_MODEL and not model.is_put:
        return registry.settings.max_input_tokens
    return settings_for(model.model, registry.settings).max_input_tokens


def _card(
    model: Target,
    registry: ModelRegistry,
    router: Router,
    placement: Placement | TokenlineError | None,
    queued: int,
) -> ModelCard:
    problem = ""
    if isinstance(placement, TokenlineError):
        problem = placement.message
    elif router.is_draining(model.key):
        problem = "It is being drained, to make room for new weights."
    elif model.version and not registry.workers_of(model.version):
        problem = router.launch_error(model.version)
    # The gateway has flags of its own for the default model.
    options = model.model.options if model.is_put or model.key != DEFAULT_MODEL else {}
    retired = registry.retired_versions()
    return ModelCard(
        key=model.key,
        names=model.names,
        source=model.model.source,
        version=model.public_version,
        fingerprint=_fingerprint(model, placement),
        ready=isinstance(placement, Placement),
        problem=problem,
        is_replaced=model.is_put,
        max_model_len=max_model_len(model, registry),
        max_input_tokens=int(options.get("max_input_tokens") or 0) or None,
        max_queue=int(options.get("max_queue") or 0) or None,
        queued=queued,
        worker_fingerprint=model.version,
        old_versions={
            each: public_version(each, "")
            for each in retired
            if registry.catalog.versions[each].key == model.key
        },
    )


def _fingerprint(target: Target, placement: Placement | TokenlineError | None) -> str | None:
    if not isinstance(placement, Placement):
        return None
    templates = {
        status.template_fingerprint
        for status in map(placement.text.status_on, placement.text_stages)
        if status
    }
    numerics = {worker.numerics for worker in placement.workers.all}
    if len(templates) > 1 or len(numerics) > 1:
        return None
    return placement.workers.promises.fingerprint(numerics.pop(), templates.pop(), target.adapter)
