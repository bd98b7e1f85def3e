"""What each name in a request stands for, by the cards that the broker last sent."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from tokenline.errors import ModelNotFound, TokenlineError, Unavailable
from tokenline.protocol.models import DEFAULT_MODEL, ModelCard
from tokenline.runtime.settings import Settings
from tokenline.schemas.generation import PLACEHOLDER_NAMES

# How long a request waits for a gateway that has just started to hear from the broker.
_FIRST_CARDS_SECONDS = 2
_MAX_NAMES_IN_ERROR = 20


@dataclass(frozen=True)
class ModelEntry:
    """A model or an adapter, with this gateway's own flags applied."""

    card: ModelCard
    # The one in replies.
    name: str
    # Whether its workers must have the files of this gateway's `--model`.
    is_checked: bool
    max_model_len: int | None
    max_input_tokens: int | None


def listed(names: Iterable[str]) -> str:
    """For an error's message, which stays short however many there are."""
    all_names = list(names)
    num_left_out = len(all_names) - _MAX_NAMES_IN_ERROR
    some = " or ".join(all_names[:_MAX_NAMES_IN_ERROR]) or "no model"
    return f"{some} or {num_left_out} more" if num_left_out > 0 else some


class ModelDirectory:
    """The cards outlast the broker. Until the first come, only this gateway's own model is known."""

    def __init__(self, settings: Settings) -> None:
        self.cards: tuple[ModelCard, ...] | None = None
        # The default's names come first. These two are replaced whenever the cards change.
        self.by_name: dict[str, ModelEntry] = {}
        self.by_key: dict[str, ModelEntry] = {}
        # What answers a request that names no model. None if it has been deleted.
        self.default: ModelEntry | None = None
        self._settings = settings
        self._has_cards = asyncio.Event()
        self._index((ModelCard(DEFAULT_MODEL, settings.model_names, settings.model),))

    def observe(self, cards: tuple[ModelCard, ...] | None) -> None:
        if cards is not None and cards != self.cards:
            self.cards = cards
            self._index(cards)
            self._has_cards.set()

    def get(self, name: str | None) -> ModelEntry | None:
        if name and name in self.by_name:
            return self.by_name[name]
        return self.default if not name or name in PLACEHOLDER_NAMES else None

    def find(self, name: str | None) -> ModelEntry:
        if entry := self.get(name):
            return entry
        raise self.unknown(name)

    async def resolve(self, name: str | None) -> ModelEntry:
        """As `find`, but gives the first cards a moment to come."""
        if self.get(name) is None:
            await self.wait_for_cards()
        return self.find(name)

    async def wait_for_cards(self) -> None:
        if self.cards is None:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._has_cards.wait(), _FIRST_CARDS_SECONDS)

    def name_in_replies(self, name: str | None) -> str:
        """Also for one that is gone, whose replies can still be resumed."""
        if entry := self.get(name):
            return entry.name
        if not name or name in (*PLACEHOLDER_NAMES, *self._settings.model_names):
            return self._settings.model_name
        return name

    def unknown(self, name: str | None, param: str = "model") -> TokenlineError:
        if self.cards is None:
            return Unavailable("No broker has told this gateway yet which models there are.")
        wanted = name[:200] if name else "a default model"
        return ModelNotFound(f"This server runs {listed(self.by_name)}, not {wanted}.", param)

    def _index(self, cards: tuple[ModelCard, ...]) -> None:
        settings = self._settings
        namesakes = (card for card in cards if settings.model_name in card.names)
        defaults = (card for card in cards if card.key == DEFAULT_MODEL)
        own_card = next(namesakes, None) or next(defaults, None)
        self.default = self._entry(own_card, is_own=True) if own_card else None
        self.by_name = dict.fromkeys(settings.model_names, self.default) if self.default else {}
        self.by_key = {}
        for card in cards:
            # The broker may know the default by other names than this gateway, which are not checked.
            is_namesake = card is own_card and settings.model_name in card.names
            entry = self.default if self.default and is_namesake else self._entry(card, is_own=False)
            self.by_key[card.key] = entry
            for name in card.names:
                self.by_name.setdefault(name, entry)
        if self.default:
            self.by_key[self.default.card.key] = self.default

    def _entry(self, card: ModelCard, is_own: bool) -> ModelEntry:
        settings = self._settings
        is_own_default = is_own and card.key == DEFAULT_MODEL
        has_own_flags = is_own or card.queue == DEFAULT_MODEL
        max_model_len = card.max_model_len
        # New weights have been told their limit, which the card then has.
        if max_model_len and settings.max_total_tokens and has_own_flags and not card.is_replaced:
            max_model_len = min(max_model_len, settings.max_total_tokens)
        return ModelEntry(
            card,
            name=settings.model_name if is_own_default else card.names[0],
            is_checked=is_own_default and not card.is_replaced,
            max_model_len=max_model_len,
            max_input_tokens=card.max_input_tokens or (settings.max_input_tokens if has_own_flags else None),
        )
