import os
import time

import pytest

from tokenline.runtime.kv_folders import ORPHAN_SECONDS, FolderName, KVFolders
from tokenline.runtime.settings import Settings

MODEL, OTHER_MODEL = "a" * 16, "b" * 16


def folders(root, server="one"):
    return KVFolders(Settings(kv_cache_dir=root, broker_address=f"ipc://{server}"))


@pytest.fixture
def live(tmp_path):
    return folders(tmp_path).claim_for_rank_zero(MODEL)


def orphan(root, like: FolderName, mode=0o700, age=0, **changes):
    name = like._replace(**{"cache_id": os.urandom(8).hex()} | changes)
    (root / str(name)).mkdir()
    (root / str(name)).chmod(mode)
    os.utime(root / str(name), (time.time() - age,) * 2)
    return name


def names_in(root):
    return {path.name for path in root.iterdir()}


def test_each_orphan_goes_to_one_successor_and_a_live_folder_to_none(tmp_path, live):
    orphans = {orphan(tmp_path, live), orphan(tmp_path, live)}
    claimed = [folders(tmp_path).claim_for_rank_zero(MODEL) for _ in range(3)]
    assert set(claimed[:2]) == orphans and claimed[2] not in {live, *orphans}


def test_no_other_servers_models_or_users_folder_is_adopted(tmp_path, live):
    (tmp_path / "elsewhere").mkdir(mode=0o700)
    link = live._replace(cache_id="c" * 16)
    (tmp_path / str(link)).symlink_to(tmp_path / "elsewhere")
    unsuitable = [
        link,
        orphan(tmp_path, live, server="0" * 16),
        orphan(tmp_path, live, fingerprint=OTHER_MODEL),
        orphan(tmp_path, live, rank=1),
        orphan(tmp_path, live, mode=0o755),
    ]
    assert folders(tmp_path).claim_for_rank_zero(MODEL) not in unsuitable


def test_a_rank_refuses_a_folder_that_others_can_read(tmp_path, live):
    orphan(tmp_path, live, mode=0o777, cache_id=live.cache_id, rank=1)
    with pytest.raises(OSError, match="open to other users"):
        folders(tmp_path).claim(MODEL, live.cache_id, 1)


def test_orphans_that_nobody_will_adopt_are_removed(tmp_path, live):
    kept = [live, orphan(tmp_path, live), orphan(tmp_path, live, server="0" * 16, fingerprint=OTHER_MODEL)]
    orphan(tmp_path, live, fingerprint=OTHER_MODEL)
    orphan(tmp_path, live, server="0" * 16, age=ORPHAN_SECONDS + 1)
    os.utime(tmp_path / str(live), (0, 0))
    folders(tmp_path).remove_abandoned(MODEL)
    assert names_in(tmp_path) == set(map(str, kept))
