"""Parses the command line, and turns any known error into one line."""

import argparse
import logging
import os
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from tokenline.cli import batch, commands, tgi_flags
from tokenline.errors import TokenlineError
from tokenline.runtime.logs import configure_logging
from tokenline.runtime.settings import URL_VARIABLE, add_flags, read_settings


def _serve(flags: argparse.Namespace) -> int:
    from tokenline.supervisor.serve import serve

    notices = tgi_flags.translate(flags, os.environ)
    settings = read_settings(flags)
    configure_logging("tokenline", settings)
    for notice in notices:
        logging.getLogger(__name__).warning("%s", notice)
    return serve(settings)


def _bench(flags: argparse.Namespace) -> int:
    from tokenline.bench.command import run

    return run(flags)


def _positive(text: str) -> int:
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
    tgi_flags.add_flags(serve)
    serve.set_defaults(run=_serve)

    def client_command(
        name: str, run: Callable[[argparse.Namespace], int], summary: str
    ) -> argparse.ArgumentParser:
        command = subcommands.add_parser(name, help=summary, description=summary)
        command.add_argument("--url", help=f"the server (default: {URL_VARIABLE}, or http://127.0.0.1:8000)")
        command.add_argument("--api-key", help="if the server needs one (default: TOKENLINE_API_KEY)")
        command.set_defaults(run=run)
        return command

    chat = client_command("chat", commands.chat, "talk to the model")
    chat.add_argument("message", nargs="*", help="send only this, and exit")
    chat.add_argument("--system", help="the system prompt")
    chat.add_argument("--temperature", type=float)
    chat.add_argument("--max-tokens", type=int)
    chat.add_argument("--seed", type=int)

    tail = client_command("tail", commands.tail, "print a request's text from its start, as it grows")
    tail.add_argument("id")
    tail.add_argument("--json", action="store_true", help="print each event as a line of JSON")

    client_command("cancel", commands.cancel, "cancel a request").add_argument("id")

    status = client_command("status", commands.status, "show the server's processes and load")
    status.add_argument("--json", action="store_true", help="print /v1/status as it is")

    many = client_command("batch", batch.run, "run a JSON Lines file of requests; run it again to resume")
    many.add_argument("input", type=Path, help="OpenAI batch lines or bare request bodies")
    many.add_argument("-o", "--output", type=Path, required=True)
    many.add_argument("--concurrency", type=_positive, default=64, help="requests in flight (default: 64)")

    bench = client_command("bench", _bench, "measure any OpenAI-compatible server with fixed workloads")
    bench.add_argument("workloads", nargs="*", help="single, chat, crowd, rag or agent (default: all)")
    bench.add_argument("--model", help="the name to ask for (default: the server's first)")
    bench.add_argument("--tokenizer", help="hub name or folder, to cut prompts with (default: the model)")
    bench.add_argument("--temperature", type=float, default=0.0, help="above 0, also top-k 40, top-p 0.95")
    bench.add_argument("--runs", type=_positive, default=3, help="medians are of this many (default: 3)")
    bench.add_argument("--seed", type=int, help="for the same prompts on two servers (default: random)")
    bench.add_argument("--json", action="store_true", help="print JSON; the table goes to standard error")
    return parser


def main() -> NoReturn:
    flags = build_parser().parse_args()
    try:
        sys.exit(flags.run(flags))
    except TokenlineError as error:
        sys.exit(f"tokenline: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:
        # Python would otherwise complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
