"""A judge's main loop: it serves one problem, a solution at a time, until the scheduler hangs up."""

import os
import socket
import sys
import traceback

from harness.engine.device import roofline
from harness.engine.judge.context.card_access import CardAccess
from harness.engine.judge.context.problem_context import ProblemContext
from harness.engine.judge.context.reference_guard import BrokenContext
from harness.engine.judge.context.scheduler_link import SchedulerLink
from harness.engine.judge.retries import evaluate
from harness.engine.model.file_use import FileUse
from harness.engine.model.workspace import Workspace
from harness.engine.protocol.evaluating import ContextLost, Evaluate, JudgeFailed
from harness.engine.sandbox import Sandbox
from harness.engine.sandbox.user_files import Shown, granted
from harness.errors import HarnessError
from harness.system import memory
from harness.system.cards import Card
from harness.system.channel import Channel
from harness.system.cores import Cores
from harness.system.lock import Lock


def serve(channel: Channel, server: socket.socket, card: Card, cores: Cores, sandbox: Sandbox, shown: Shown) -> None:
    sys.dont_write_bytecode = sys.pycache_prefix is None  # leave nothing in the user's folders
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # so that every operator of a reference is seen. Baselines run elsewhere.
    locks = [file for purpose in ("time", "memory") for file in Lock(card, purpose).files()]
    sandbox.enter_as_judge(shown + granted(map(str, (*locks, roofline.cache_file(card)))))
    access, context = CardAccess(card, server, cores), None
    scheduler = SchedulerLink(channel, FileUse(sandbox.scratch, own_files=locks), access.lock)
    while (request := channel.receive([Evaluate])) is not None:
        if context is None:
            context = ProblemContext(request.job.problem, request.settings, request.seed, access, Workspace(sandbox))
            if card.device == "cpu":
                memory.limit_memory()
        try:
            scheduler.begin(request)
            channel.send(scheduler.judged(evaluate(context, request, scheduler)))
        except BrokenContext as error:
            return channel.send(ContextLost(error.step, str(error)))
        except Exception as error:
            message = str(error) if isinstance(error, HarnessError) else f"the judge failed: {error!r}"
            return channel.send(JudgeFailed(message, traceback.format_exc()))
