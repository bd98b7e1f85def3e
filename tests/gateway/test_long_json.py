import asyncio
import os
import random
from contextlib import closing

import pytest

from gateway.http import spool as spool_module
from gateway.http.long_json import GROWING_TEXT, JsonTemplate, SpooledArray, SpooledItems, SpooledString
from gateway.http.spool import Column, Spool
from tokenline.errors import Overloaded
from tokenline.protocol.events import compact_json


@pytest.fixture(autouse=True)
def little_memory(monkeypatch):
    monkeypatch.setattr(spool_module, "MAX_BYTES_IN_MEMORY", 100)


def with_spool(check):
    async def run():
        with closing(Spool()) as spool:
            check(spool)

    asyncio.run(run())


def test_columns_that_grow_in_any_order_read_back_whole():
    def check(spool):
        rng = random.Random(0)
        columns = [(Column(spool), bytearray()) for _ in range(7)]
        for _ in range(2000):
            column, expected = rng.choice(columns)
            data = rng.randbytes(rng.choice([0, 1, 30, 30, 9000]))
            column.append(data)
            expected += data
            start = rng.randint(0, len(expected))
            stop = min(len(expected), start + rng.choice([0, 10, 10_000]))
            assert b"".join(column.chunks(start, stop)) == expected[start:stop]
        for column, expected in columns:
            assert b"".join(column.chunks()) == expected

    with_spool(check)


@pytest.mark.parametrize("odd_text", ["\u2028\x00", "\ud800"])
def test_long_values_give_the_json_of_plain_ones(odd_text):
    pieces = ["", 'a"', "\\", "😀", odd_text] * 50

    def check(spool):
        text, array, items = SpooledString(spool), SpooledArray(spool), SpooledItems(spool)
        for piece in pieces:
            text.append(piece)
            array.append({"piece": piece})
        for index in range(2):
            items.start_item({"index": index, "text": GROWING_TEXT, "state": "open"})
            for piece in pieces:
                items.append_text(piece)
        items.update_item({"index": 1, "text": GROWING_TEXT, "state": "closed"})
        value = [odd_text, text + text, {"array": array}, items, items.last_text, SpooledArray(spool)]

        whole = "".join(pieces)
        plain_items = [
            {"index": index, "text": whole, "state": state} for index, state in enumerate(["open", "closed"])
        ]
        plain = [odd_text, whole * 2, {"array": [{"piece": each} for each in pieces]}, plain_items, whole, []]
        assert b"".join(JsonTemplate.of(value).chunks()).decode() == compact_json(plain)

    with_spool(check)


def test_spools_leave_half_of_the_disk_free(monkeypatch):
    megabyte = bytes(1 << 20)
    written = []

    def disk_of_eight_megabytes(_):
        return os.statvfs_result((1 << 20, 1 << 20, 8, 0, 8 - len(written), 0, 0, 0, 0, 0))

    def fill(spool):
        column = Column(spool)
        with pytest.raises(Overloaded, match="TMPDIR"):
            for _ in range(9):
                column.append(megabyte)
                written.append(megabyte)
        assert len(written) == 4

    monkeypatch.setattr(os, "fstatvfs", disk_of_eight_megabytes)
    # Closing gives the room back.
    for _ in range(2):
        written.clear()
        with_spool(fill)
