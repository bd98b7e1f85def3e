"""Reads a request's log as it stands, a page at a time."""

from collections.abc import Callable

from gateway.http.accepted import parse_event
from gateway.http.pacing import Pacer
from gateway.request_service import RequestService
from tokenline.protocol.events import Event
from tokenline.store.operations import Page


async def read_snapshot(
    service: RequestService, request_id: str, first_page: Page, apply: Callable[[Event], None]
) -> None:
    """Applies the events that the log had at `first_page`, and so agrees with that page's state."""
    pacer = Pacer()
    page = first_page
    num_applied = 0
    while events := page.events[: first_page.event_count - num_applied]:
        for data in events:
            apply(parse_event(data))
            if pacer.spend(len(data)):
                await pacer.wait_for_turn()
        num_applied += len(events)
        if num_applied == first_page.event_count:
            return
        page = await service.read_page(request_id, first=num_applied + 1)
