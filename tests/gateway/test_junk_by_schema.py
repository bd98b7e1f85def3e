"""Schemathesis over the OpenAPI description, valid and invalid alike: no fault, and no hang."""

import httpx2
import hypothesis
import pytest
import schemathesis

from tests.support.faults import assert_no_fault, no_faults


def call_with_examples(server, operation):
    """Returns the statuses that it got."""
    statuses = set()
    strategies = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

    @hypothesis.settings(
        max_examples=30,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.one_of(strategies))
    def call(case):
        answer = case.call(base_url=server.url, timeout=60)
        headers = {name: values[0] for name, values in answer.headers.items()}
        response = httpx2.Response(answer.status_code, headers=headers, content=answer.content)
        assert_no_fault(response, case.body)
        statuses.add(answer.status_code)

    call()
    return statuses


@pytest.mark.slow
def test_no_route_fails_or_hangs(short_context_server):
    server = short_context_server
    statuses = set()
    description = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
    description.validate()
    operations = [found.ok() for found in description.get_all_operations()]
    with no_faults(server):
        for operation in operations:
            statuses |= call_with_examples(server, operation)
    assert len(operations) > 30 and {200, 400, 404, 422} <= statuses
