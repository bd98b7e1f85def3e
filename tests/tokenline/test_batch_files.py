import json
import os

import pytest

from tokenline.cli.batch_input import read_requests
from tokenline.cli.batch_output import ResultsFile
from tokenline.errors import InvalidRequest

BODY = {"prompt": "é\u2028🙂"}
CHAT = {"custom_id": "c", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": []}}
TEXT = json.dumps(BODY, ensure_ascii=False) + "\n\n" + json.dumps(CHAT)


def read(tmp_path, raw):
    (tmp_path / "in.jsonl").write_bytes(raw)
    return read_requests(tmp_path / "in.jsonl")


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_files_read_the_same_however_they_were_saved(encoding, newline, tmp_path):
    lines = read(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert lines == read(tmp_path, TEXT.encode() + b"\n")
    assert [(line.line_number, line.custom_id, line.route, line.body) for line in lines] == [
        (1, "line-1", "/v1/completions", BODY),
        (3, "c", "/v1/chat/completions", {"messages": []}),
    ]


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b'{"prompt": ', "not valid JSON"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b"[1]", "one JSON object"),
        (b'{"custom_id": "c", "prompt": "a"}', "same as on line 3"),
        (b'{"url": "/v1/embeddings", "body": {}}', "`url`"),
    ],
)
def test_a_bad_line_spoils_only_itself(raw, message, tmp_path):
    *good, bad = read(tmp_path, TEXT.encode() + b"\n" + raw)
    assert not any(line.error for line in good) and bad.line_number == 4 and message in bad.error.message


def test_a_row_cut_short_is_redone_and_a_foreign_file_is_not_touched(tmp_path):
    first, second = read(tmp_path, TEXT.encode())
    path = tmp_path / "out.jsonl"
    results = ResultsFile(path)
    results.add_reply(first, "a", {})
    results.add_reply(second, "b", {})
    path.write_bytes(path.read_bytes()[:-9])
    again = ResultsFile(path)
    assert again.has(first) and not again.has(second) and again.run_key == results.run_key

    with pytest.raises(InvalidRequest, match="left alone"):
        ResultsFile(tmp_path / "in.jsonl")
    assert (tmp_path / "in.jsonl").read_text() == TEXT


REQUESTS = [BODY, CHAT, {"prompt": ["] {", "b"], "stop": ['"']}]
LAYOUTS = {
    "a pretty-printed array": json.dumps(REQUESTS, indent=2),
    "an array with no indents": json.dumps(REQUESTS, indent=0),
    "an array on one line": json.dumps(REQUESTS),
    "an array with an item to a line": "[\n" + ",\n".join(map(json.dumps, REQUESTS)) + ",\n]",
    "braces that share lines": "[ " + ", ".join(json.dumps(item, indent=2) for item in REQUESTS) + " ]",
    "pretty-printed objects": "\n".join(json.dumps(item, indent="\t") for item in REQUESTS),
    "objects with nothing between": "".join(map(json.dumps, REQUESTS)),
    "two files joined": json.dumps(REQUESTS[:1], indent=2) + "\ufeff" + json.dumps(REQUESTS[1:], indent=2),
}


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_requests_that_lines_do(layout, newline, encoding, tmp_path):
    def contents(requests):
        return [(request.key, request.route, request.body, request.error) for request in requests]

    requests = read(tmp_path, LAYOUTS[layout].replace("\n", newline).encode(encoding))
    assert contents(requests) == contents(read(tmp_path, "\n".join(map(json.dumps, REQUESTS)).encode()))
    assert len({request.custom_id for request in requests}) == 3


def test_a_request_is_named_after_where_it_starts(tmp_path):
    requests = read(tmp_path, b'[\n {\n  "prompt": "a"\n },\n {"prompt": "b"}, {"prompt": "c"}\n]')
    assert [(request.custom_id, request.place) for request in requests] == [
        ("line-2", "Line 2"),
        ("line-5-item-1", "Line 5, item 1"),
        ("line-5-item-2", "Line 5, item 2"),
    ]


@pytest.mark.parametrize("indent", [0, 2])
def test_a_bad_item_spoils_only_itself(indent, tmp_path):
    text = json.dumps([BODY, {"n": 2, "prompt": "a", "stop": "b"}, CHAT], indent=indent)
    first, bad, last = read(tmp_path, text.replace('"n": 2,', '"n": 2').encode())
    assert first.body == BODY and last.body == CHAT["body"]
    assert bad.line_number == 5 and "at line 7, column" in bad.error.message


def test_no_part_of_a_bad_item_is_taken_for_a_request(tmp_path):
    text = '{\n "n": 2\n "messages": [\n  {"role": "user", "content": "a"}\n ]\n}\n'
    text += '{"prompt": "a"}, "n": 2}\n{"prompt":\n  {"prompt": "b"}\n{"prompt": "c"}'
    requests = read(tmp_path, text.encode())
    assert [(request.line_number, request.body) for request in requests] == [
        (1, None),
        (7, None),
        (8, None),
        (9, {"prompt": "b"}),
        (10, {"prompt": "c"}),
    ]


@pytest.mark.parametrize(
    "make_text",
    [
        lambda size: '{"prompt": "a", "n":\n{"prompt": "a"}\n' * size,
        lambda size: json.dumps([BODY] * size),
        lambda size: json.dumps([BODY] * size, indent=2),
        lambda size: json.dumps({"prompt": [1] * size}, indent=2),
    ],
)
def test_reading_takes_work_in_proportion_to_the_file(make_text, tmp_path, monkeypatch):
    raw_decode = json.JSONDecoder.raw_decode
    scanned = []

    def counting_decode(self, text, start=0):
        # An error costs a pass over all the text before it, to number its line.
        scanned.append(len(text))
        value, end = raw_decode(self, text, start)
        scanned[-1] = end - start
        return value, end

    monkeypatch.setattr(json.JSONDecoder, "raw_decode", counting_decode)
    text = make_text(1000)
    read(tmp_path, text.encode())
    assert len(text) / 2 < sum(scanned) < 10 * len(text)


def run_batch(tmp_path, *lines, finish=True):
    """Each reply is the prompt that it answers."""
    requests = read(tmp_path, "\n".join(map(json.dumps, lines)).encode())
    results = ResultsFile(tmp_path / "out.jsonl")
    for request in requests:
        if results.has(request):
            continue
        if request.error:
            results.add_error(request, request.error)
        else:
            results.add_reply(request, "id", request.body["prompt"])
    if finish:
        results.finish(requests)
    return saved_rows(tmp_path)


def saved_rows(tmp_path):
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    return [(row["custom_id"], row["response"] and row["response"]["body"]) for row in rows]


A, B, EDITED_A = (
    {"custom_id": name, "prompt": prompt} for name, prompt in [("a", "old"), ("b", "other"), ("a", "new")]
)


def test_an_edited_line_has_one_row_and_it_is_the_new_one(tmp_path):
    run_batch(tmp_path, A, B, {"prompt": "old"})
    expected = [("a", "new"), ("b", "other"), ("line-3", "new")]
    assert run_batch(tmp_path, EDITED_A, B, {"prompt": "new"}) == expected


def test_an_edit_that_fails_does_not_leave_the_old_reply(tmp_path):
    run_batch(tmp_path, A)
    assert run_batch(tmp_path, {"custom_id": "a", "body": 1}) == [("a", None)]


def test_a_removed_line_keeps_its_latest_row(tmp_path):
    run_batch(tmp_path, A, B)
    run_batch(tmp_path, EDITED_A, B, finish=False)
    assert run_batch(tmp_path, B) == [("b", "other"), ("a", "new")]


def test_a_repeated_custom_id_has_one_row(tmp_path):
    run_batch(tmp_path, A)
    assert run_batch(tmp_path, EDITED_A, A) == [("a", "new"), ("line-2", None)]


def test_a_kill_while_the_file_is_rewritten_loses_nothing(tmp_path, monkeypatch):
    run_batch(tmp_path, A, B)
    (tmp_path / "out.jsonl").chmod(0o600)
    requests = read(tmp_path, f"{json.dumps(EDITED_A)}\n{json.dumps(B)}".encode())
    results = ResultsFile(tmp_path / "out.jsonl")
    results.add_reply(requests[0], "id", "new")

    def die_with_half_written(descriptor):
        os.ftruncate(descriptor, 30)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "fsync", die_with_half_written)
        results.finish(requests)
    assert all(map(ResultsFile(tmp_path / "out.jsonl").has, requests))
    assert run_batch(tmp_path, EDITED_A, B) == [("a", "new"), ("b", "other")]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
    assert (tmp_path / "out.jsonl").stat().st_mode & 0o777 == 0o600
