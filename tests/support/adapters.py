"""Adapters for tests: written by PEFT, or from an integer hash; and a stand-in for a worker's loader."""

import json
from itertools import count

from tests.support import hashed_models
from tokenline.protocol.models import Adapter

PREFIX = "base_model.model.model."


def write_hashed(folder, shapes, rank=4, seed=0, **config):
    """`shapes` has each module's outputs and inputs. The bytes are the same on any host."""
    tensors = {}
    for module, (num_outputs, num_inputs) in shapes.items():
        key = f"{PREFIX}{module}.lora_" + (
            "embedding_{}" if "embed" in module or module == "wte" else "{}.weight"
        )
        for half, shape in ("A", (rank, num_inputs)), ("B", (num_outputs, rank)):
            tensors[key.format(half)] = hashed_models._values(f"{seed} {module} {half}", shape, bits=12)
    folder.mkdir(parents=True, exist_ok=True)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 3, "target_modules": ".*"} | config
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(hashed_models._safetensors(tensors, "F32"))
    return folder


def shapes_of(runner, only=""):
    targets = runner.weights.lora_targets.by_module
    return {name: (one.num_outputs, one.num_inputs) for name, one in targets.items() if only in name}


def checked(runner, folder):
    """With its id, as the broker would name it."""
    return Adapter(str(folder), runner.adapter_loader.library.fetch(Adapter(str(folder))).id)


def hashed_adapter(runner, folder, only="", **options):
    """For every module of the runner's model whose name has `only` in it."""
    return checked(runner, write_hashed(folder, shapes_of(runner, only), **options))


def loaded(runner, adapter):
    """Its handle."""
    loader = BlockingLoader(runner.adapter_loader)
    handle = loader.load(adapter)
    assert loader.poll() == {handle: None}
    return handle


class BlockingLoader:
    """A worker's loader, whose loads all end at the next poll, so that chance has no say in a step."""

    def __init__(self, loader):
        self.unload, self.wait = loader.unload, loader.wait
        self._loader = loader
        self._num_pending = 0

    def load(self, adapter):
        self._num_pending += 1
        return self._loader.load(adapter)

    def poll(self):
        ended = self._loader.poll()
        while len(ended) < self._num_pending:
            self._loader.wait()
            ended |= self._loader.poll()
        self._num_pending = 0
        return ended


class ToyAdapterLoader:
    """A load ends at the next poll, unless its id is `held`. Those whose source is in `errors` fail."""

    def __init__(self):
        self.held, self.errors = set(), {}
        # Every id that was asked for, and the id of each handle that is loading or loaded.
        self.loads, self.ids = [], {}
        self._pending = {}
        self._handles = count(1)

    def load(self, adapter):
        handle = next(self._handles)
        self.loads.append(adapter.id)
        self._pending[handle], self.ids[handle] = adapter, adapter.id
        return handle

    def poll(self):
        ready = [handle for handle, adapter in self._pending.items() if adapter.id not in self.held]
        ended = {handle: self.errors.get(self._pending.pop(handle).source) for handle in ready}
        for handle in filter(ended.get, ended):
            del self.ids[handle]
        return ended

    def unload(self, handle):
        del self.ids[handle]

    def wait(self):
        pass
