"""Looks at requests in Redis, since asking the gateway would count as reading them."""

from tests.support.waiting import wait_until


def state_of(server, request_id):
    return server.redis.hget(f"tokenline:request:{request_id}", "state")


def active_request(server):
    """The id of the one interactive request that is queued or running."""
    (request_id,) = wait_until(lambda: server.redis.zrange("tokenline:active:interactive", 0, -1))
    return request_id
