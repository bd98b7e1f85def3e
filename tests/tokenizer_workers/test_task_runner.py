"""Large, endless and crashing work, beside ordinary work. The processes are real."""

import os
import select
import signal
import time
from dataclasses import replace

import psutil
import pytest

from tests.support.hashed_models import EOS
from tests.support.waiting import wait_until
from tokenizer_workers import input_processor, task_runner
from tokenizer_workers.fair_queue import FairQueue
from tokenizer_workers.input_processor import InputProcessor
from tokenizer_workers.task_runner import TaskRunner
from tokenline.errors import ContextLengthExceeded
from tokenline.protocol import codec
from tokenline.protocol.messages import Tokenize, Tokenized, TokenizerCall
from tokenline.protocol.request import Chat, Constraint, Request
from tokenline.protocol.token_ids import pack_token_ids, unpack_token_ids
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

TEMPLATE = (
    "{% for _ in range(loops or 0) %}{% for _ in range(loops) %}{% endfor %}{% endfor %}"
    "{{ '.' * (dots or 0) }}{{ '<|end|>' * 10000 if verbose }}"
    "{% for m in messages %}{{ m.content }}{% endfor %}"
)
MESSAGE = {"role": "user", "content": "Hi"}
ENDLESS = {"loops": 100_000}
LARGE_TEXT = "the cat " * 40_000


@pytest.fixture(scope="module")
def processor(hashed_model, tmp_path_factory):
    template = tmp_path_factory.mktemp("template") / "chat.jinja"
    template.write_text(TEMPLATE)
    return InputProcessor(ModelFiles(str(hashed_model)), Settings(chat_template=template))


@pytest.fixture
def make_runner(processor):
    runners = []

    def make(stall_timeout=600):
        runners.append(TaskRunner(lambda _: processor, stall_timeout))
        return runners[-1]

    yield make
    for runner in runners:
        for task_id in list(runner._tasks):
            runner.abort(task_id)
        finish(runner)


@pytest.fixture
def runner(make_runner):
    return make_runner()


def request(attempt, *prompts, context=1 << 20, **fields):
    return Tokenize(attempt, Request(prompts, **fields), context)


def chat(num_messages=1, **options):
    return Chat((MESSAGE,) * num_messages, template_options=options)


def large_and_endless(attempt, **fields):
    return request(attempt, chat(2000, **ENDLESS), **fields)


def replies(runner):
    """By id, in the order in which they were given."""
    messages = [codec.decode(payload) for _, payload in runner.outbox]
    return {
        getattr(message, "attempt", None) or message.call_id: message
        for message in messages
        if not getattr(message, "pending", False)
    }


def run_until(runner, condition):
    runner.advance()
    while not condition():
        select.select(runner.output_fds(), [], [], 0.05)
        runner.advance()


def finish(runner):
    run_until(runner, lambda: not runner.output_fds())
    return replies(runner)


def reply_to(runner, message):
    runner.outbox.clear()
    runner.submit(message)
    (reply,) = finish(runner).values()
    return reply


def pids(runner):
    return [process._pid for process, _ in runner._running.values()]


def test_ordinary_requests_are_answered_at_once_beside_large_ones(runner):
    runner.submit(large_and_endless("large"))
    runner.advance()
    runner.submit(request("text", "the cat " * 3000))
    runner.submit(request("ids", (1,) * 100_000))
    runner.submit(request("chat", chat(20, enable_thinking=False, reasoning_effort="low")))
    assert list(replies(runner)) == ["text", "ids", "chat"]
    assert runner.held_attempts() == ["large"]


@pytest.mark.parametrize(
    "message",
    [
        request("a", "the cat " * 5000),
        request("a", *["a"] * 1024),
        request("a", "a", bad_words=tuple(map(str, range(1024)))),
        request("a", chat(500)),
        request("a", chat(loops=3)),
        request("a", chat(verbose=True)),
    ],
    ids=["text", "prompts", "bad words", "messages", "a count", "template output"],
)
def test_other_work_leaves_the_loop_and_waits_for_no_large_task(runner, processor, message):
    runner.submit(large_and_endless("large"))
    runner.submit(message)
    assert runner.held_attempts() == ["large", "a"]
    run_until(runner, lambda: replies(runner))
    job = processor.process_request(message.request, message.max_sequence_tokens)
    assert replies(runner) == {"a": Tokenized("a", job)}


def test_a_grammar_is_checked_off_the_loop_and_only_once(runner):
    constraint = Constraint("guided_regex", regex="only(ce)+")
    runner.submit(request("first", "a", constraint=constraint))
    assert not replies(runner)
    job = finish(runner)["first"].job
    runner.submit(request("second", "a", constraint=constraint))
    assert replies(runner)["second"].job == job


def test_large_tasks_run_one_at_a_time_and_tenants_take_turns(runner):
    for attempt in ["a1", "a2", "a3"]:
        runner.submit(request(attempt, LARGE_TEXT, tenant="a", context=100))
    runner.advance()
    runner.submit(request("b1", LARGE_TEXT, tenant="b", context=100))
    runner.advance()
    assert len(pids(runner)) == 1
    assert list(finish(runner)) == ["a1", "b1", "a2", "a3"]


def test_one_tenant_cannot_take_every_slot():
    queue = FairQueue(max_running=3, max_running_per_tenant=2)
    for item in ["a1", "a2", "a3"]:
        queue.add("a", item)
    assert list(iter(queue.start_next, None)) == ["a1", "a2"]
    queue.add("b", "b1")
    queue.add("b", "b2")
    assert list(iter(queue.start_next, None)) == ["b1"]


def test_an_abort_ends_running_and_waiting_work(runner):
    for attempt in ["running", "waiting"]:
        runner.submit(large_and_endless(attempt))
    runner.advance()
    (pid,) = pids(runner)
    runner.abort("waiting")
    runner.abort("running")
    assert runner.held_attempts() == []
    assert finish(runner) == {} and not psutil.pid_exists(pid)


def test_an_endless_template_ends_with_an_error(make_runner):
    error = reply_to(make_runner(stall_timeout=0.2), request("a", chat(**ENDLESS))).error
    assert (error.code, error.param) == ("invalid_request", "messages") and "--stall-timeout" in error.message


def test_work_that_makes_progress_may_outlast_the_stall_timeout(make_runner, processor, monkeypatch):
    encode = processor._encoder._encode_whole

    def slow_encode(*arguments):
        busy_until = time.process_time() + 0.002
        while time.process_time() < busy_until:
            pass
        return encode(*arguments)

    monkeypatch.setattr(processor._encoder, "_encode_whole", slow_encode)
    reply = reply_to(make_runner(stall_timeout=0.5), request("a", *["a" * 1000] * 400))
    assert len(reply.job.prompts) == 400


def test_a_template_cannot_take_all_the_memory(runner):
    error = reply_to(runner, request("a", chat(dots=1 << 30))).error
    assert (error.code, error.param) == ("invalid_request", "messages") and "256 MiB" in error.message


def test_a_task_that_needs_more_than_a_short_one_may_have_starts_again(runner):
    runner._short.limits = replace(task_runner._SHORT_LIMITS, cpu_seconds=0.001)
    assert reply_to(runner, request("a", chat(loops=1000))).job.prompts == (tuple(b"Hi"),)


def test_a_grammar_that_overflows_the_stack_is_refused(runner):
    chain = {str(index): {"items": {"$ref": f"#/$defs/{index + 1}"}} for index in range(4500)}
    schema = {"$defs": chain | {"4500": {"type": "string"}}, "$ref": "#/$defs/0"}
    error = reply_to(runner, request("a", "a", constraint=Constraint("guided_json", schema=schema))).error
    assert (error.code, error.param) == ("invalid_request", "guided_json")


def test_a_frozen_process_is_killed(runner):
    runner.submit(large_and_endless("a"))
    runner.advance()
    ((process, _),) = runner._running.values()
    os.kill(process._pid, signal.SIGSTOP)
    process.deadline = 0
    error = finish(runner)["a"].error
    assert (error.code, error.retryable) == ("unavailable", True)


def test_a_process_holds_none_of_the_stages_descriptors(runner):
    runner.submit(large_and_endless("a"))
    runner.advance()
    # The standard three, and its pipe.
    wait_until(lambda: psutil.Process(pids(runner)[0]).num_fds() == 4)


def test_a_failed_fork_fails_only_its_request(runner, monkeypatch):
    def fork():
        raise BlockingIOError(11, "Resource temporarily unavailable")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fork", fork)
        assert reply_to(runner, request("a", LARGE_TEXT)).error.code == "unavailable"
    assert reply_to(runner, request("b", LARGE_TEXT)).job


def test_a_call_is_reported_as_pending_and_not_done_twice(runner):
    call = TokenizerCall("call", "gateway-1", LARGE_TEXT, add_special_tokens=False)
    runner.submit(call)
    runner.advance()
    runner.submit(call)
    assert runner.held_attempts() == []
    finish(runner)
    assert {address for address, _ in runner.outbox} == {"gateway-1"}
    pending = [codec.decode(payload).pending for _, payload in runner.outbox]
    assert pending[0] and pending.count(False) == 1


@pytest.mark.parametrize("truncate", [1, 100, 5000, 70_000])
def test_a_truncated_prompt_is_the_end_of_the_whole(processor, truncate):
    text = "".join(f"the {number} é cats <|end|>" for number in range(5000))
    job = processor.process_request(Request((text,), truncate=truncate), 80_000)
    assert job.prompts == (tuple(processor._tokenizer.encode(text)[-truncate:]),)


def test_a_prompt_far_past_the_context_is_not_tokenized_to_its_end(processor):
    sizes = []
    with pytest.raises(ContextLengthExceeded, match="at most 500000"):
        processor.process_request(Request(("😀" * 2_000_000,)), 500_000, lambda _, size: sizes.append(size))
    assert sum(sizes) < 300_000


def test_each_limit_allows_its_value_and_names_the_field(runner, monkeypatch):
    monkeypatch.setattr(input_processor, "MAX_PROMPT_TOKENS", 12)
    monkeypatch.setattr(input_processor, "MAX_TEXT_CHARACTERS", 14)

    def call(prompt):
        return TokenizerCall("call", "gateway", prompt, add_special_tokens=False)

    for allowed, refused, param, limit in [
        (request("a", "xxxxxx", (1,) * 6), request("a", "xxxxxx", (1,) * 7), "prompt", 12),
        (call("x" * 12), call("x" * 13), "prompt", 12),
        (call(pack_token_ids([EOS] * 2)), call(pack_token_ids([EOS, EOS, 1])), "tokens", 14),
        (request("a", chat(7), truncate=1), request("a", chat(8), truncate=1), "messages", 14),
    ]:
        assert getattr(reply_to(runner, allowed), "error", None) is None
        error = reply_to(runner, refused).error
        assert error.param == param and f"`{param}`" in error.message and str(limit) in error.message


def test_spans_count_bytes(runner):
    result = reply_to(runner, TokenizerCall("call", "gateway", "éx", False, with_spans=True))
    assert unpack_token_ids(result.spans).tolist() == [0, 2, 0, 2, 2, 3]
