"""`serve`: judge over HTTP, for trainers and for `--server`."""

import argparse
import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from harness.cli import options
from harness.service.capacity import Limits


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    settings = options.settings_from(args)
    options.require_results_folder(args)

    from harness.report.as_json import emit
    from harness.report.user_files import require_no_user_files
    from harness.results.store import Store
    from harness.schedule.evaluator import Evaluator, warm_up
    from harness.schedule.server.messages import token
    from harness.service.access import Access
    from harness.service.server import serve

    require_no_user_files(store := Store(args.results))
    access = Access(args.host, token())
    os.environ.pop("HARNESS_TOKEN", None)  # or a solution outside the strict sandbox would inherit it
    limits = Limits(body_bytes=args.max_body << 20, queue=args.max_queue, kept=args.keep)

    def announce(url: str) -> None:
        if args.json:
            emit("serve", {"url": url, "card": evaluator.card.name, "sandbox": settings.sandbox})
        else:
            print(f"Serving {url} on {evaluator.card.name}, with --sandbox {settings.sandbox}. Ctrl-C stops.")
        print(end="", flush=True)

    with Evaluator(settings, ray=args.ray, server="") as evaluator:
        warm_up(evaluator)
        asyncio.run(serve(evaluator, store, access, args.port, limits, announce))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = options.parser(
        "serve", "Judge over HTTP. The evaluation's options are the defaults and the limits of each request.", ""
    )
    add, defaults = parser.add_argument, Limits()
    add("--port", type=_within(0, 65535), default=8000, metavar="N", help="default: %(default)s; 0 takes a free one")
    add("--host", type=_host, default="127.0.0.1", help="default: %(default)s; any other needs HARNESS_TOKEN")
    add("--results", type=Path, default=Path("results"), metavar="DIR", help="for the records and the accepted tasks")
    add("--ray", metavar="ADDRESS", help="run on a Ray cluster")
    for flag, default, unit, text in (
        ("--max-body", defaults.body_bytes >> 20, "MIB", "the largest request"),
        ("--max-queue", defaults.queue, "N", "the most distinct evaluations that wait or run"),
        ("--keep", defaults.kept, "N", "the most task ids that are remembered"),
    ):
        add(flag, type=_within(1, 10**9), default=default, metavar=unit, help=f"{text} (default: %(default)s)")
    options.add_settings(parser)
    parser.set_defaults(sandbox="strict")
    return parser


def _within(least: int, most: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not (text.strip().isdecimal() and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return number


def _host(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the host is empty. Give an address; 0.0.0.0 stands for all")
    return text.strip().strip("[]")
