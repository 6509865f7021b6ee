"""A judge's life: it serves one problem, a solution at a time, until the scheduler hangs up."""

import socket
import sys
import traceback

from harness.device import host
from harness.device.cards import Card
from harness.errors import HarnessError
from harness.job import Job
from harness.judge.bench import Bench, ContextLost
from harness.judge.evaluation import evaluate
from harness.plain import from_plain, to_plain
from harness.process.channel import Channel
from harness.settings import Settings


def serve(channel: Channel, server: socket.socket) -> None:
    sys.dont_write_bytecode = sys.pycache_prefix is None  # leave nothing in the user's folders
    bench = None
    while (request := channel.receive()) is not None:
        job = from_plain(Job, request["job"])
        if bench is None:
            settings, card = from_plain(Settings, request["settings"]), from_plain(Card, request["card"])
            bench = Bench(job.problem, settings, card, request["seed"], server, channel.send)
            if card.device == "cpu":
                host.limit_memory()
        try:
            channel.send({"record": to_plain(evaluate(bench, job, request["skipped"], request["audit_only"]))})
        except ContextLost as error:
            channel.send({"lost": str(error)})
            return
        except Exception as error:
            message = str(error) if isinstance(error, HarnessError) else f"the judge failed: {error!r}"
            channel.send({"error": message, "log": traceback.format_exc()})
            return
