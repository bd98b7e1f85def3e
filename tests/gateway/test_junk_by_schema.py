"""Schemathesis over the OpenAPI description, valid and invalid alike: no 500, and no hang."""

import hypothesis
import schemathesis

from tests.support.processes import Server


def test_no_route_fails_or_hangs(tiny_model, tmp_path):
    with Server(tmp_path, model=tiny_model, max_total_tokens=40) as server:
        description = schemathesis.openapi.from_url(f"{server.url}/openapi.json")
        description.validate()
        operations, statuses = [found.ok() for found in description.get_all_operations()], set()
        for operation in operations:
            modes = [operation.as_strategy(generation_mode=mode) for mode in schemathesis.GenerationMode]

            @hypothesis.settings(
                max_examples=30,
                derandomize=True,
                database=None,
                deadline=None,
                suppress_health_check=list(hypothesis.HealthCheck),
            )
            @hypothesis.given(hypothesis.strategies.one_of(modes))
            def answers(case):
                response = case.call(timeout=60)
                statuses.add(response.status_code)
                assert response.status_code < 500 or "deadline_exceeded" in response.text, response.text

            answers()
        assert len(operations) > 30 and {200, 400, 404, 422} <= statuses
        assert "Traceback" not in server.log and "Dropped" not in server.log
