import json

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
