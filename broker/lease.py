"""The lease in Redis that lets only one broker run at a time."""

import logging
import os
import threading
import time

from tokenline.errors import TokenlineError
from tokenline.store.connection import Store
from tokenline.store.operations import Lease

logger = logging.getLogger(__name__)

# How long a dead broker keeps its successor waiting. A lease that lapses unclaimed is just
# taken again, so a slow moment costs nothing.
_LEASE_MILLISECONDS = 1200
_RENEW_SECONDS = _LEASE_MILLISECONDS / 1000 / 4
_RETRY_SECONDS = 0.05
_WARN_AFTER_SECONDS = 5


class BrokerLease:
    def __init__(self, store: Store, identity: str) -> None:
        self._store = store
        self._identity = identity

    def acquire(self) -> None:
        """Waits for the lease, then renews it from a thread. Losing it ends the process."""
        started_at = time.monotonic()
        has_warned = False
        while not (acquired := self._try_to_hold(_LEASE_MILLISECONDS)):
            if not has_warned and time.monotonic() - started_at > _WARN_AFTER_SECONDS:
                has_warned = True
                obstacle = "Redis" if acquired is None else "another broker to leave this Redis"
                logger.warning("Waiting for %s", obstacle)
            time.sleep(_RETRY_SECONDS)
        threading.Thread(target=self._keep_renewing, name="lease", daemon=True).start()

    def release(self) -> None:
        self._try_to_hold(milliseconds=1)

    def _keep_renewing(self) -> None:
        while self._try_to_hold(_LEASE_MILLISECONDS) is not False:
            time.sleep(_RENEW_SECONDS)
        logger.error("Another broker holds the lease; exiting.")
        os._exit(1)

    def _try_to_hold(self, milliseconds: int) -> bool | None:
        """None when Redis cannot say."""
        try:
            return self._store.run(Lease(self._identity, milliseconds))
        except TokenlineError:
            return None
