"""A tiny random Llama with SmolLM2's tokenizer, whose replies a request can steer in any dialect."""

import json
import shutil
from pathlib import Path

from tokenline.runtime.model_files import ModelFiles

CONTEXT = 32768
# One token each. Greedy decoding repeats the first for ever, and at temperature 1 any token may come.
GREEDY_WORD = " information"
# The only token that an EOS follows. Neither is ever sampled by chance.
FINAL_WORD = " goodbye"

# Short, so that the most messages allowed fit the context.
_CHAT_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}bot{% endif %}"
)
# What it adds to one message of a user's.
CHAT_TEMPLATE_TOKENS = 3


def write_checkpoint(folder: Path) -> Path:
    # Here, so that `--help` and `--list` need not wait for PyTorch.
    import torch
    import transformers
    from tokenizers import Tokenizer

    from tests.support.checkpoints import ONE_LAYER, SMOL, random_model

    transformers.logging.disable_progress_bar()
    source = ModelFiles(SMOL)
    tokenizer = Tokenizer.from_file(str(source.folder / "tokenizer.json"))
    (greedy,), (final,) = (tokenizer.encode(word).ids for word in (GREEDY_WORD, FINAL_WORD))
    eos = source.config["eos_token_id"]
    sizes = {"vocab_size": tokenizer.get_vocab_size(), "hidden_size": 32, "max_position_embeddings": CONTEXT}
    model = random_model("llama", ONE_LAYER | sizes | {"eos_token_id": eos})
    with torch.no_grad():
        # Channel 0 reaches the head unchanged, and so acts as a bias that FINAL_WORD turns round.
        (layer,) = model.model.layers
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
        model.model.embed_tokens.weight[:, 0] = 4
        model.model.embed_tokens.weight[final, 0] = -4
        biases = model.lm_head.weight[:, 0].zero_()
        biases[greedy], biases[final], biases[eos] = 1, -8, -12
    model.to(torch.bfloat16).save_pretrained(folder)
    shutil.copyfile(source.folder / "tokenizer.json", folder / "tokenizer.json")
    config = source.read_json("tokenizer_config.json") | {"chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder
