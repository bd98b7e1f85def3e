"""Parses the command line, and turns any known error into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from tokenline.cli import batch, client_commands, llama_cpp_flags, tgi_flags, vllm_flags, vllm_syntax
from tokenline.errors import TokenlineError
from tokenline.runtime.logs import configure_logging
from tokenline.runtime.settings import URL_VARIABLE, add_flags, read_settings
from tokenline.runtime.stage import STAGE_MODULES, stage_command

Command = Callable[[argparse.Namespace], int]


def _serve(flags: argparse.Namespace) -> int:
    notices = vllm_flags.translate(flags, os.environ) + tgi_flags.translate(flags, os.environ)
    settings = read_settings(flags)
    local = Path(os.path.expanduser(settings.model.partition(":")[0]))
    if settings.revision and local.exists():
        notices.append(
            f"--revision has no effect, since the model is a {'folder' if local.is_dir() else 'file'}."
        )
    # Only now, since the hub's client reads its variables as it is imported.
    from tokenline.supervisor.serve import serve

    configure_logging("tokenline", settings)
    for notice in notices:
        logging.getLogger(__name__).warning("%s", notice)
    return serve(settings)


def _stage(flags: argparse.Namespace) -> NoReturn:
    """Replaces this process, so the stage gets its pid and its signals, and none of the CLI's imports."""
    command = [*stage_command(flags.role), *flags.stage_flags]
    os.execv(command[0], command)


def _bench(flags: argparse.Namespace) -> int:
    from tokenline.bench.command import run

    return run(flags)


def _positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError("must be a whole number from 1 up")
    return int(text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tokenline", description="An LLM server whose streams do not break."
    )
    parser.add_argument("--version", action="version", version=version("tokenline"))
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = subcommands.add_parser(
        "serve",
        help="run the server",
        epilog="Each flag is also a variable: --max-queue is TOKENLINE_MAX_QUEUE.",
    )
    add_flags(serve)
    vllm_flags.add_flags(serve)
    tgi_flags.add_flags(serve)
    serve.set_defaults(run=_serve)

    stage = subcommands.add_parser(
        "stage",
        help="run one stage of the pipeline",
        description="Runs the stage of one ROLE. `tokenline stage ROLE --help` lists its flags.",
    )
    # The metavar is what the error for a missing role prints.
    stage.add_argument(
        "role", choices=STAGE_MODULES, metavar="{" + ",".join(STAGE_MODULES) + "}", help="the ROLE"
    )
    stage_flags = stage.add_argument(
        "stage_flags", nargs=argparse.REMAINDER, metavar="FLAGS", help="passed to the stage"
    )
    stage_flags.required = False
    stage.set_defaults(run=_stage)

    def client_command(name: str, run: Command, summary: str) -> argparse.ArgumentParser:
        command = subcommands.add_parser(name, help=summary, description=summary)
        command.add_argument("--url", help=f"the server (default: {URL_VARIABLE}, or http://127.0.0.1:8000)")
        command.add_argument("--api-key", help="if the server needs one (default: TOKENLINE_API_KEY)")
        command.set_defaults(run=run)
        return command

    chat = client_command("chat", client_commands.chat, "talk to the model")
    chat.add_argument("message", nargs="*", help="send only this, and exit")
    chat.add_argument("--model", help="a model or an adapter (default: the server's)")
    chat.add_argument("--system", help="the system prompt")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int)
    chat.add_argument("--seed", type=int)

    tail = client_command("tail", client_commands.tail, "print a request's text from its start, as it grows")
    tail.add_argument("id")
    tail.add_argument("--json", action="store_true", help="print each event as a line of JSON")

    client_command("cancel", client_commands.cancel, "cancel a request").add_argument("id")

    status = client_command("status", client_commands.status, "show the server's models, processes and load")
    status.add_argument("--json", action="store_true", help="print /v1/status as it is")

    batch_command = client_command(
        "batch", batch.run, "run a JSON or JSON Lines file of requests; run it again to resume"
    )
    batch_command.add_argument("input", type=Path, help="OpenAI batch lines or bare request bodies")
    batch_command.add_argument("-o", "--output", type=Path, required=True)
    batch_command.add_argument(
        "--concurrency", type=_positive_int, default=64, help="requests in flight (default: 64)"
    )

    bench = client_command("bench", _bench, "measure any OpenAI-compatible server with fixed workloads")
    bench.add_argument("workloads", nargs="*", help="single, chat, crowd, rag or agent (default: all)")
    bench.add_argument("--model", help="the name to ask for (default: the server's first)")
    bench.add_argument("--tokenizer", help="hub name or folder, to cut prompts with (default: the model)")
    bench.add_argument("--temperature", type=float, default=0.0, help="above 0, also top-k 40, top-p 0.95")
    bench.add_argument("--runs", type=_positive_int, default=3, help="medians are of this many (default: 3)")
    bench.add_argument("--seed", type=int, help="for the same prompts on two servers (default: random)")
    bench.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    parser = build_parser()
    if arguments[:1] != ["serve"]:
        return parser.parse_args(arguments)
    llama_cpp_flags.refuse(arguments)
    flags = parser.parse_args(vllm_syntax.plain_arguments(arguments))
    if flags.config:
        from_file = parser.parse_args(["serve", *vllm_syntax.config_arguments(flags.config)])
        if flags.model_tag:
            from_file.model = None
        for name, value in vars(from_file).items():
            if getattr(flags, name) is None:
                setattr(flags, name, value)
    return flags


def main() -> NoReturn:
    try:
        flags = parse_arguments(sys.argv[1:])
        sys.exit(flags.run(flags))
    except TokenlineError as error:
        sys.exit(f"tokenline: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python would otherwise complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
