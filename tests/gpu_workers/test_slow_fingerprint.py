"""One rank can take longer over its fingerprint or its packing than the others may wait in a collective."""

import multiprocessing
import os
import shutil
import socket
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest.mock import patch

import pytest
from torch import distributed

from gpu_workers import checkpoint_version, loading
from gpu_workers.distributed.group import TensorParallelGroup
from gpu_workers.distributed.launch import RankInfo
from gpu_workers.weights.store import WeightStore
from tests.support import hashed_models
from tests.support.ports import free_port
from tests.support.waiting import wait_until
from tokenline.runtime.fingerprints import weights_fingerprint
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings

pytestmark = pytest.mark.slow


def load_rank(model, rank, port, store_folder, slow_step):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gather = patch.object(
        TensorParallelGroup, "all_gather_json", autospec=True, side_effect=TensorParallelGroup.all_gather_json
    )
    module = checkpoint_version if slow_step == "weights_fingerprint" else loading
    step = getattr(module, slow_step)

    def take_long_while_collectives_go_on(*arguments):
        enough = collectives.call_count + 4 * rank
        wait_until(lambda: collectives.call_count >= enough)
        return step(*arguments)

    listener = socket.create_server(("127.0.0.1", port)) if rank == 0 else None
    settings = Settings(
        model, tensor_parallel=2, threads=1, kv_cache_tokens=1024, weight_store_dir=store_folder
    )
    with gather as collectives, patch.object(module, slow_step, take_long_while_collectives_go_on):
        rank_info = RankInfo(rank, ("127.0.0.1", port), listener)
        runner = loading.load_model(ModelFiles(model), settings, rank_info, WeightStore(settings))
    distributed.destroy_process_group()
    return runner.fingerprint


@pytest.mark.parametrize("slow_step", ["weights_fingerprint", "open_checkpoint"])
def test_ranks_keep_answering_each_other_while_one_is_slow(hashed_model, tmp_path, slow_step):
    load = partial(load_rank, str(hashed_model), port=free_port(), store_folder=tmp_path, slow_step=slow_step)
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        fingerprints = set(pool.map(load, range(2)))
    assert fingerprints == {weights_fingerprint([hashed_model / "model.safetensors"])}


def test_weights_that_are_replaced_during_the_load_get_no_fingerprint(tmp_path):
    path = hashed_models.write_model(tmp_path / "model", "llama") / "model.safetensors"
    load_weights = loading.load_weights

    def load_then_replace(*arguments):
        weights = load_weights(*arguments)
        os.replace(shutil.copy(path, tmp_path), path)
        return weights

    settings = Settings(str(path.parent), threads=1, kv_cache_tokens=1024)
    with (
        patch.object(loading, "load_weights", load_then_replace),
        pytest.raises(RuntimeError, match="changed while"),
    ):
        loading.load_model(ModelFiles(settings.model), settings)
