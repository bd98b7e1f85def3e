import json
import random
from collections import Counter

from gateway.api.openai.bodies import ChatBody, CompletionBody
from gateway.api.responses.bodies import ResponseBody
from gateway.api.tgi.bodies import Parameters
from tests.support.processes import Server
from tokenline.schemas.native import NativeBody

JUNK = [None, True, 0, 1, -1, 3, 1.5, 1e308, 2**70, "", "a", "\0", [], [1], ["a"], [[1]], [None], [{}], {}]
JUNK += [{"1": 1}, {"type": "x"}, {"type": "regex", "value": 3}, [{"type": "function"}]]
TRITON = [
    "text_input",
    "stop_words",
    "top_k",
    "top_p",
    "beam_width",
    "end_id",
    "stop_words_list",
    "parameters",
]
ROUTES = {
    "/v1/completions": ({"prompt": "a"}, CompletionBody.model_fields),
    "/v1/chat/completions": ({"messages": [{"role": "user", "content": "a"}]}, ChatBody.model_fields),
    "/v1/requests": ({"prompt": "a"}, NativeBody.model_fields),
    "/v1/responses": ({"input": "a"}, ResponseBody.model_fields),
    "/generate": ({}, Parameters.model_fields),
    "/v2/models/ensemble/generate": ({"text_input": "a"}, TRITON),
    "/v2/models/tensorrt_llm/generate_stream": ({"input_ids": [1]}, [*TRITON, "input_ids", "input_lengths"]),
    "/tokenize": ({"prompt": "a"}, ["prompt", "messages", "tools", "inputs"]),
}


def test_junk_in_any_field_gets_an_answer_and_breaks_nothing(tiny_model, tmp_path):
    rng, statuses = random.Random(0), Counter()
    with Server(tmp_path, model=tiny_model, max_total_tokens=24) as server:
        for _ in range(1500):
            route = rng.choice(list(ROUTES))
            body, fields = ROUTES[route]
            body = body | {rng.choice(list(fields)): rng.choice(JUNK) for _ in range(rng.randint(1, 2))}
            body = {"inputs": "a", "parameters": body} if route == "/generate" else body
            status = server.http.post(route, content=json.dumps(body)).status_code
            assert status < 500 or "timeout" in body, (route, body)
            statuses[status // 100] += 1
        assert statuses[2] > 100 and "Traceback" not in server.log and "Dropped" not in server.log
