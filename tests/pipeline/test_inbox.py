import json

import pytest

from tests.support.waiting import wait_until

BODY = {"prompt": "Hi", "max_tokens": 3, "seed": 1, "ignore_eos": True}


def log_of(server, request_id):
    wait_until(
        lambda: server.redis.hget(f"tokenline:request:{request_id}", "state") in ("completed", "failed")
    )
    return [json.loads(entry["data"]) for _, entry in server.redis.xrange(f"tokenline:events:{request_id}")]


def submit(server, **fields):
    return server.redis.xadd("tokenline:requests", fields)


def test_an_entry_gives_what_http_gives(server):
    log = log_of(server, submit(server, request=json.dumps(BODY)))
    assert [event["type"] for event in log] == ["accepted", "token", "token", "token", "done"]
    assert [event["token_id"] for event in log[1:-1]] == server.client.generate(**BODY)["choices"][0][
        "token_ids"
    ]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"request": "{"}, "not valid JSON"),
        ({"request": b"\xff\xfe"}, "not valid JSON"),
        ({"request": json.dumps(BODY | {"guided_json": '{"const": "\\ud800"}'})}, "`guided_json`"),
        ({"body": "{}"}, "no `request`"),
        ({"request": json.dumps(BODY), "seed": "4"}, "`seed`"),
        ({"request": json.dumps(BODY), "id": "a b"}, "`id`"),
        ({"request": json.dumps(BODY | {"top_p": 3})}, "`top_p`"),
        ({"request": json.dumps(BODY | {"prompt": [99999]})}, "99999"),
    ],
)
def test_a_bad_entry_gets_an_error_event(server, fields, words):
    (event,) = log_of(server, submit(server, **fields))
    assert words in event["error"]["message"]


def test_an_id_never_overwrites(server):
    submit(server, id="mine", request=json.dumps(BODY))
    second = submit(server, id="mine", request=json.dumps(BODY | {"max_tokens": 9}))
    assert "already exists" in log_of(server, second)[0]["error"]["message"]
    assert len(log_of(server, "mine")) == 5


def test_a_backlog_drains_beside_a_long_stream_and_does_not_starve_it(server, streams):
    server.redis.xgroup_create("tokenline:finished", "backlog", "$", mkstream=True)
    with server.redis.pipeline() as pipeline:
        for index in range(2000):
            pipeline.xadd("tokenline:requests", {"id": f"bulk-{index}", "request": json.dumps(BODY)})
        pipeline.execute()
    assert server.client.generate(**BODY)["state"] == "completed"
    assert server.redis.xlen("tokenline:requests") > 0
    streams.begin(server.url)
    finished = []
    while len(finished) < 2000:
        assert server.redis.zcard("tokenline:active:inbox") <= 512
        ((_, entries),) = server.redis.xreadgroup("backlog", "me", {"tokenline:finished": ">"}, block=60_000)
        finished += [(entry["id"], entry["state"]) for _, entry in entries if entry["id"].startswith("bulk")]
    assert sorted(finished) == sorted((f"bulk-{index}", "completed") for index in range(2000))
    streams.assert_unchanged()
