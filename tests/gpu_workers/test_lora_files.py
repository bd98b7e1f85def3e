"""Reading adapters, keeping them by content, and answering the broker."""

import os
import shutil
import threading
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from gpu_workers.lora import library as library_module
from gpu_workers.lora.service import AdapterService
from gpu_workers.lora.store import AdapterStore
from tests.support import hashed_models
from tests.support.adapters import PREFIX, write_hashed
from tests.support.engines import generate, job, load
from tests.support.mock_hub import mock_hub, run_with
from tests.support.waiting import wait_until
from tokenline.errors import ModelChanged, ModelLoadFailed, StartupError
from tokenline.protocol.messages import AdapterChecked, CheckAdapter, KeepAdapters
from tokenline.protocol.models import Adapter
from tokenline.runtime.settings import Settings

Q_PROJ = "layers.0.self_attn.q_proj"
SHAPES = {Q_PROJ: (144, 90)}
A, B = (f"{PREFIX}{Q_PROJ}.lora_{half}.weight" for half in "AB")
WEIGHTS = "adapter_model.safetensors"
# Stored requests name adapters by id, so it must never change.
ID = "d3605f2ae3b18f96632db760ae7f8bbe"


@pytest.fixture(scope="module")
def runner(hashed_model):
    return load(hashed_model, weight_store=False, max_lora_rank=8)


@pytest.fixture
def copies(tmp_path):
    return tmp_path / "store" / "adapters"


@pytest.fixture
def library(runner, copies):
    return replace(runner.adapter_loader.library, store=AdapterStore(copies, keep_seconds=1000))


@pytest.fixture
def folder(tmp_path):
    return write_hashed(tmp_path / "lora", SHAPES)


def test_the_id_is_of_what_the_adapter_computes(library, folder):
    def id_with(**options):
        return library.fetch(Adapter(str(write_hashed(folder, SHAPES, **options)))).id

    harmless = {
        "lora_dropout": 0.1,
        "base_model_name_or_path": "x",
        "a_later_option": None,
        "use_dora": False,
    }
    assert id_with() == id_with(**harmless) == id_with(lora_alpha=1.5, use_rslora=True) == ID
    assert len({ID, id_with(seed=1), id_with(lora_alpha=4), id_with(alpha_pattern={"q_proj": 5})}) == 4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_the_bits_of_the_same_values_in_float32(runner, folder, dtype):
    rounded, outputs = {name: one.to(dtype) for name, one in load_file(folder / WEIGHTS).items()}, []
    for tensors in rounded, {name: one.float() for name, one in rounded.items()}:
        save_file(tensors, folder / WEIGHTS)
        adapter = Adapter(str(folder), runner.adapter_loader.library.fetch(Adapter(str(folder))).id)
        outputs += generate(runner, [job(range(9), 3, adapter)])[0]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"peft_type": "IA3"}, '`peft_type` is "IA3"'),
        ({"task_type": "SEQ_CLS"}, "`task_type`"),
        ({"alora_invocation_tokens": [1]}, "`alora_invocation_tokens`"),
        ({"layer_replication": [[0, 1]]}, "`layer_replication`"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"init_lora_weights": "loftq"}, "loftq"),
        ({"a_later_option": 0}, "`a_later_option`, which is not known"),
        ({"\ud800": 1}, r"`\\ud800`"),
        ({"r": 5}, "with the rank 5"),
        ({"r": "4"}, "`r` must be"),
        ({"lora_alpha": float("nan")}, "`lora_alpha` must be"),
        ({"rank_pattern": {"q_proj": 2}}, "with the rank 2"),
        ({"alpha_pattern": {"(": 2}}, "is not valid"),
        ({"target_modules": "((a{999}){999}){999}"}, "is too large"),
        ({"target_modules": r"((.|..|.*)*)*(\1\2)*\d\d"}, "takes too long"),
        ({"target_modules": ["k_proj"]}, "leave out"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [1]}, "leave out"),
        ({"exclude_modules": ["q_proj"]}, "leave out"),
        ({"rank": 9}, "--max-lora-rank is 8"),
        ({"shapes": {Q_PROJ: (144, 91)}}, "91 inputs and 144 outputs.*another model"),
        (
            {"shapes": {"layers.2.mlp.up_proj": (137, 90)}},
            "layers.2.mlp.up_proj, and the model has no linear",
        ),
        ({"shapes": {"layers.0.mlp.experts.1.up_proj": (137, 90)}}, "routed experts"),
        ({"shapes": {"lm_head": (311, 90)}, "ensure_weight_tying": True}, "`ensure_weight_tying`"),
        ({"shapes": {}}, "no LoRA weights"),
    ],
)
def test_a_config_or_module_that_cannot_be_honoured_is_named(library, folder, copies, options, named):
    write_hashed(folder, **{"shapes": SHAPES} | options)
    with pytest.raises(ModelLoadFailed, match=f"Cannot load the adapter {folder}: .*({named})"):
        library.fetch(Adapter(str(folder)))
    assert not copies.exists()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({B: None}, "has no `lora_B`"),
        ({A: torch.full((4, 90), torch.inf)}, "not finite"),
        ({A: torch.zeros(4, 90, dtype=torch.int8)}, "stored as I8"),
        ({A: torch.zeros(4, 90, 1)}, "has the shapes"),
        ({A.removeprefix("base_model.model."): torch.zeros(4, 90)}, "under two names"),
        ({f"{Q_PROJ}.lora_magnitude_vector": torch.zeros(144)}, "DoRA"),
        ({f"{Q_PROJ}.lora_B.bias": torch.zeros(144)}, "trained bias"),
        ({"model.norm.weight": torch.zeros(90)}, "model.norm.weight is neither"),
    ],
)
def test_no_tensor_is_passed_over(library, folder, changes, named):
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({name: one.clone() for name, one in tensors.items() if one is not None}, folder / "new")
    (folder / "new").replace(folder / WEIGHTS)
    with pytest.raises(ModelLoadFailed, match=named):
        library.fetch(Adapter(str(folder)))


def test_files_that_are_no_adapter_are_refused(library, folder, hashed_model):
    def refuses(named, source=folder, revision=None):
        with pytest.raises(ModelLoadFailed, match=named):
            library.fetch(Adapter(str(source), revision=revision))

    refuses("looks like a full model", hashed_model)
    refuses("no such folder", folder / "absent")
    refuses("it is a file", folder / WEIGHTS)
    refuses("has a revision", revision="v2")
    whole = (folder / WEIGHTS).read_bytes()
    for content in (b"", whole[:5], whole[:50], whole[:-4], whole + b"more"):
        (folder / WEIGHTS).write_bytes(content)
        refuses("truncated or damaged")
    (folder / WEIGHTS).unlink()
    refuses("it has neither")
    torch.save({A: Adapter("not a tensor")}, folder / "adapter_model.bin")
    refuses("holds more than tensors")
    (folder / "adapter_config.json").write_text("[")
    refuses("adapter_config.json is truncated")


def test_an_adapter_comes_from_the_hub_at_its_revision(folder, tmp_path):
    code = (
        "from gpu_workers.lora.content import AdapterContent\n"
        "from gpu_workers.lora.peft_reader import read_adapter\n"
        "print(AdapterContent.of(read_adapter('owner/model', 'old')).id)"
    )
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    with mock_hub(tmp_path / "hub", files | {"adapter_model.bin": "unused", "code.py": "unused"}) as hub:
        result = run_with(hub, code)
        assert result.stdout.strip() == ID, result.stderr
        assert hub.fetched == set(files)
    assert [path.name for path in tmp_path.glob("hub/hub/*/snapshots/*")] == ["b" * 40]


def test_the_copy_outlives_its_source_and_is_verified(library, folder, copies):
    adapter = Adapter(str(folder), library.fetch(Adapter(str(folder))).id)
    (copies / ID).write_bytes((copies / ID).read_bytes()[:-1] + b"x")
    # The source mends it.
    assert library.fetch(adapter).id == ID
    write_hashed(folder, SHAPES, seed=1)
    assert library.fetch(adapter).id == ID
    (copies / ID).write_bytes(b"")
    with pytest.raises(ModelChanged, match="has changed"):
        library.fetch(adapter)
    shutil.rmtree(folder)
    with pytest.raises(ModelChanged, match="no such folder"):
        library.fetch(adapter)


def test_without_a_folder_for_copies_the_source_serves(library, folder, copies, caplog):
    copies.parent.write_text("in the way")
    assert library.fetch(Adapter(str(folder), ID)).id == ID
    assert "Cannot keep a copy" in caplog.text


def test_copies_expire_unless_they_are_named_or_in_use(library, folder, copies):
    named, used, unused = (
        library.fetch(Adapter(str(write_hashed(folder, SHAPES, seed=seed)))).id for seed in range(3)
    )
    assert (copies / unused).stat().st_mtime > time.time() + 900
    for name in (named, used, unused, f"{unused}.0a.partial", "someone else's"):
        (copies / name).touch()
        os.utime(copies / name, (0, 0))
    service = AdapterService(library, Settings())
    service.receive(KeepAdapters((named, "../../lora")))
    service.poll([used])
    wait_until(lambda: {path.name for path in copies.iterdir()} == {named, used, "someone else's"})


def test_a_check_is_made_once_and_answered_each_time(library, folder):
    service, check = AdapterService(library, Settings()), CheckAdapter("1", Adapter(str(folder)))
    service.receive(check)
    service.receive(check)
    assert wait_until(lambda: service.poll([])) == [AdapterChecked("1", ID)]
    shutil.rmtree(folder)
    service.receive(check)
    assert service.poll([]) == [AdapterChecked("1", ID)] and not service.is_busy
    service.receive(replace(check, check_id="2"))
    (answer,) = wait_until(lambda: service.poll([]))
    assert answer.error.code == "model_load_failed"


def test_lora_modules_are_checked_at_start_up(library, folder):
    service = AdapterService(library, Settings(lora_modules=f"sql={folder}"))
    pinned = {"sql": service.static_adapters["sql"].id, "lost": "0" * 32}
    restarted = AdapterService(library, Settings(lora_modules="sql=/gone,lost=/gone"), pinned)
    assert {name: adapter.id for name, adapter in restarted.static_adapters.items()} == {"sql": pinned["sql"]}
    assert service.static_adapters == {"sql": Adapter(str(folder), ID)}
    for modules, named in [("sql=/absent", "sql: .*no such folder"), (f"m={folder}", "model's own name")]:
        with pytest.raises(StartupError, match=named):
            AdapterService(library, Settings("m", lora_modules=modules))


def test_steps_go_on_while_an_adapter_is_read_and_when_that_fails(runner, monkeypatch):
    may_go_on = threading.Event()

    def read_slowly(*_):
        may_go_on.wait(60)
        raise ZeroDivisionError

    monkeypatch.setattr(library_module, "read_adapter", read_slowly)
    engine = runner.make_engine()
    engine.add("slow", job(range(9), 3, Adapter("/slow", ID)))
    engine.add("plain", job(range(9), 3))
    assert [token.attempt for _ in range(5) for token in engine.step().tokens] == ["plain"] * 3
    may_go_on.set()
    assert isinstance(wait_until(lambda: engine.step().failures)["slow"], ModelLoadFailed)
    assert not engine.attempts


@pytest.mark.slow
def test_the_fallback_refuses_adapters_by_name(folder, tmp_path):
    changes = {"hidden_act": "relu", "architectures": ["LlamaForCausalLM"]}
    model = hashed_models.write_model(tmp_path, "llama", num_hidden_layers=1, head_dim=16, **changes)
    runner = load(model, weight_store=False)
    with pytest.raises(ModelLoadFailed, match="the transformers back end does not run LoRA"):
        runner.adapter_loader.library.fetch(Adapter(str(folder)))
