"""Tells someone with a llama-server command line which flags to change."""

from tokenline.errors import StartupError
from tokenline.runtime.settings import flag_for

# Each setting, and llama-server's flags that come closest to it.
_FLAGS_BY_SETTING = {
    "model": ("-m", "-hf", "-hfr", "--hf-repo", "-hff", "--hf-file"),
    "served_model_name": ("-a", "--alias"),
    "max_total_tokens": ("-c", "--ctx-size"),
    "max_batch_size": ("-np", "--parallel"),
    "max_batch_tokens": ("-b", "--batch-size", "-ub", "--ubatch-size"),
    "threads": ("-t",),
    "lora_modules": ("--lora", "--lora-scaled"),
    "chat_template": ("--chat-template-file",),
    "default_chat_template_kwargs": ("--chat-template-kwargs",),
}
_SETTINGS = {flag: setting for setting, flags in _FLAGS_BY_SETTING.items() for flag in flags}
_NEEDLESS = (
    *("--jinja", "-ngl", "--gpu-layers", "--n-gpu-layers", "-fa", "--flash-attn"),
    *("-cb", "--cont-batching", "--no-mmap", "--metrics"),
)


def refuse(arguments: list[str]) -> None:
    """Before argparse, which would take -t as short for vLLM's -tp, and -c for its -cc."""
    names = dict.fromkeys(text.partition("=")[0] for text in arguments)
    found = [name for name in names if name in _SETTINGS or name in _NEEDLESS]
    if not found:
        return
    advice = [f"Use {flag_for(_SETTINGS[name])} for {name}." for name in found if name in _SETTINGS]
    if needless := [name for name in found if name in _NEEDLESS]:
        advice.append(f"Remove {', '.join(needless)}.")
    kind = "are flags" if found[1:] else "is a flag"
    raise StartupError(f"{', '.join(found)} {kind} of llama.cpp's. {' '.join(advice)}")
