"""vLLM's command lines start Tokenline."""

import json
import shlex

import pytest

from tests.support import hashed_models
from tests.support.processes import ToyServer
from tests.support.scripted_server import write_scripted_model
from tokenline.cli import tgi_flags, vllm_flags
from tokenline.cli.main import parse_arguments
from tokenline.errors import StartupError
from tokenline.protocol.models import Adapter
from tokenline.runtime.fingerprints import tokenizer_fingerprint
from tokenline.runtime.lora_modules import parse_lora_modules
from tokenline.runtime.model_files import ModelFiles
from tokenline.runtime.settings import Settings, read_settings


def translated(command, environment=None):
    environment = {} if environment is None else environment
    flags = parse_arguments(["serve", *shlex.split(command)])
    notices = vllm_flags.translate(flags, environment) + tgi_flags.translate(flags, environment)
    return read_settings(flags, environment), notices


def named_adapters(settings):
    return {name: adapter for name, adapter, _ in parse_lora_modules(settings.lora_modules)}


def test_adapters_are_named_as_in_vllm_or_in_tgi(tmp_path):
    as_json = json.dumps({"name": "c", "path": "with,comma", "base_model_name": "m"})
    settings, notices = translated(
        f"m --enable-lora --lora-modules a=./x=y,b=owner/b '{as_json}' d=/d --max-loras 4 --max-cpu-loras 40 "
        "--max-lora-rank 64 --lora-dtype auto --fully-sharded-loras"
    )
    sources = {"a": "./x=y", "b": "owner/b", "c": "with,comma", "d": "/d"}
    assert named_adapters(settings) == {name: Adapter(source) for name, source in sources.items()}
    assert (settings.max_loras, settings.max_lora_rank) == (40, 64)
    assert notices == ["--fully-sharded-loras is a vLLM setting that has no effect here."]

    (tmp_path / "flags.yaml").write_text("lora-modules:\n- a=/a\n- {name: b, path: /b}\n")
    settings, _ = translated(f"m --config {tmp_path / 'flags.yaml'}")
    assert named_adapters(settings) == {"a": Adapter("/a"), "b": Adapter("/b")}

    settings, _ = translated("", {"MODEL_ID": "m", "LORA_ADAPTERS": "owner/a@v2, b=/b"})
    assert named_adapters(settings) == {"owner/a": Adapter("owner/a", revision="v2"), "b": Adapter("/b")}


def test_a_recipes_command():
    settings, notices = translated(
        "Qwen/Qwen3-8B --served-model-name a b,c --revision v2 --tokenizer other/one --max-model-len 32K "
        "--tensor-parallel-size 2 --gpu-memory-utilization 0.8 --max_num_seqs=64 --enable-auto-tool-choice "
        "--tool-call-parser qwen3_coder --reasoning-parser deepseek_r1 --dtype auto --kv-cache-dtype auto "
        """--api-key k1 k2 --enable-prefix-caching --enforce-eager --allowed-origins '["*"]' -dp 3 -pp 1"""
    )
    assert settings == Settings(
        model="Qwen/Qwen3-8B",
        served_model_name="a,b,c",
        revision="v2",
        tokenizer="other/one",
        max_total_tokens=32768,
        tensor_parallel=2,
        gpu_memory_fraction=0.8,
        max_batch_size=64,
        tool_call_parser="qwen3_xml",
        reasoning_parser="think",
        api_key="k1,k2",
        cors_allow_origin="*",
        workers=3,
    )
    assert notices == ["--enforce-eager is a vLLM setting that has no effect here."]
    assert read_settings(parse_arguments(["serve"]), settings.to_environment()) == settings


@pytest.mark.parametrize(
    ("flags", "settings", "num_notices"),
    [
        ("--enable-reasoning --reasoning-parser deepseek_r1", {"reasoning_parser": "think"}, 0),
        ("--trust-remote-code", {"trust_remote_code": True}, 0),
        ("--no-trust-remote-code", {}, 0),
        ("--quantization gguf --load-format gguf", {"quantize": "gguf"}, 0),
        ("-q awq_marlin", {"quantize": "awq"}, 0),
        ("--limit-mm-per-prompt.image 0 --limit_mm_per_prompt.video=0 --skip-mm-profiling", {}, 2),
        ("-O3 -cc.cudagraph_mode=NONE --max-cudagraph-capture-size 64 --stream-interval 20", {}, 4),
        ("--hf-token --allowed-origins [] --device-memory-utilization 0.5", {"gpu_memory_fraction": 0.5}, 0),
        ("--tokenizer a/b --revision v --tokenizer-revision v", {"tokenizer": "a/b", "revision": "v"}, 0),
        (
            "--default-chat-template-kwargs.enable_thinking false --default-chat-template-kwargs.a.b_c=low",
            {"default_chat_template_kwargs": '{"enable_thinking": false, "a": {"b_c": "low"}}'},
            0,
        ),
    ],
)
def test_flags_as_recipes_write_them_before_or_after_the_model(flags, settings, num_notices):
    for command in (f"a/b {flags}", f"{flags} a/b"):
        result, notices = translated(command)
        assert (result, len(notices)) == (Settings(model="a/b", **settings), num_notices)


@pytest.mark.parametrize(("text", "tokens"), [("4096", 4096), ("25.6k", 25600), ("-1", None), ("auto", None)])
def test_lengths_as_vllm_writes_them(text, tokens):
    assert translated(f"--max-model-len {text}")[0].max_total_tokens == tokens


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("m --model n", "MODEL and --model are the same setting"),
        ("-tp 2 --tensor-parallel 4", "disagree"),
        ("--max-model-len long", "--max-model-len must be a whole number"),
        ("--tool-call-parser jamba", "--tool-call-parser must be one of .*hermes"),
        ("--quantization bitsandbytes", "--quantization must be one of .*awq"),
        ("--ssl-keyfile key.pem", "--ssl-keyfile"),
        ("--lora-dtype float16", "--lora-dtype.*make it auto"),
        ("--lora-target-modules q_proj o_proj", "--lora-target-modules"),
        ("--lora-modules ./folder", "--lora-modules must be a list of NAME=PATH"),
        ("--lora-modules a=b a=c", "a name of its own"),
        ("""--lora-modules '{"name": "a", "path": "b", "scale": 2}'""", "without `scale`"),
        ("""--lora-modules '{"name": "a", "path": 1}'""", "--lora-modules must be"),
        ("--max-cpu-loras many", "--max-cpu-loras must be a whole number"),
        ("--lora-adapters a=b=c", "--lora-adapters takes ID"),
        ("--generation-config vllm", "make it auto"),
        ("--kv-cache-dtype fp8", "--kv-cache-dtype"),
        ("m --kv-cache-dtype fp8", "--kv-cache-dtype is a vLLM setting.*make it auto"),
        ("m --hf-overrides.rope_parameters.factor 4", "--hf-overrides is a vLLM setting"),
        ("m --speculative-config.method --port 1", "--speculative-config.method needs a value"),
        ("m --default-chat-template-kwargs {} --default-chat-template-kwargs.a 1", "either whole or"),
        ("--api-key secret owner/model", "no model is named"),
        ("--default-chat-template-kwargs [1]", "must be a JSON object"),
        ("--config absent.yaml", "Cannot read --config absent.yaml"),
    ],
)
def test_what_cannot_be_honoured_is_named(command, message):
    with pytest.raises(StartupError, match=message):
        translated(command)


def test_variables():
    environment = {"VLLM_API_KEY": "secret"}
    assert translated("--hf-token t --download-dir /models", environment)[0].api_key == "secret"
    assert (environment["HF_TOKEN"], environment["HF_HUB_CACHE"]) == ("t", "/models")
    assert translated("--api-key own", environment)[0].api_key == "own"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(tmp_path, encoding):
    lines = [
        "model: from/file",
        "port: 1",
        "max_model_len: 2k",
        "served-model-name: [a, b]",
        "trust-remote-code: true",
        "enforce-eager: false",
        "default-chat-template-kwargs: {enable_thinking: false}",
    ]
    (tmp_path / "c.yaml").write_text("\r\n".join(lines), encoding)
    settings, notices = translated(f"typed/model --config {tmp_path}/c.yaml --port 2")
    assert not notices and settings == Settings(
        model="typed/model",
        port=2,
        max_total_tokens=2000,
        served_model_name="a,b",
        trust_remote_code=True,
        default_chat_template_kwargs='{"enable_thinking": false}',
    )


def test_another_tokenizer_is_used_by_every_stage_and_the_names_are_served(tmp_path):
    other = write_scripted_model(tmp_path / "other", "[{{ messages[0].content }}]", ["<|stop|>"], [], [])
    content = json.loads((other / "tokenizer.json").read_text())
    vocab = content["model"]["vocab"]
    vocab["a"], vocab["A"] = vocab["A"], vocab["a"]
    (other / "tokenizer.json").write_text(json.dumps(content))
    with ToyServer(tmp_path, tokenizer=other, served_model_name="first,second") as server:

        def post(route, **body):
            return server.http.post(route, json=body)

        assert post("/tokenize", messages=[{"role": "user", "content": "a"}]).json()["tokens"] == list(b"[A]")
        forced = post("/v1/completions", model="second", prompt="x", max_tokens=2, logit_bias={"97": 100})
        assert (forced.json()["model"], forced.json()["choices"][0]["text"]) == ("first", "AA")
        constrained = post("/v1/completions", prompt="x", guided_choice=["aA"])
        assert constrained.json()["choices"][0]["text"] == "aA"
        assert post("/v2/models/second/generate", text_input="x", max_tokens=1).status_code == 200
        refused = post("/v1/completions", model=server.model, prompt="x")
        assert refused.status_code == 404 and "first or second" in refused.text


def test_another_tokenizer_makes_another_model(tmp_path):
    model = str(hashed_models.write_model(tmp_path / "model", "llama"))
    other = str(write_scripted_model(tmp_path / "other", "", ["<|stop|>"], [], []))
    fingerprints = [tokenizer_fingerprint(ModelFiles(model, tokenizer=name)) for name in (None, model, other)]
    assert fingerprints[0] == fingerprints[1] != fingerprints[2]
    with pytest.raises(StartupError, match=f"The tokenizer {tmp_path} has no tokenizer.json"):
        ModelFiles(model, tokenizer=str(tmp_path))
