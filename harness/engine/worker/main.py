"""A worker's main loop: it answers requests until the judge hangs up.

The fork server calls `start`. Under a tool this module is then run as a program, and takes over the same sockets.
"""

import contextlib
import faulthandler
import json
import os
import socket
import sys
from pathlib import Path

import torch.utils.cpp_extension  # noqa: F401 (imported in the fork server, so that no worker waits for it)

from harness.engine.protocol.starting import Done, Request, StartWorker
from harness.engine.sandbox import Sandbox
from harness.engine.sandbox.user_files import Shown
from harness.engine.worker import keeper
from harness.engine.worker.session import Session
from harness.plain import from_plain, to_plain
from harness.system.channel import Channel
from harness.system.processes import module_command


def start(
    connection: socket.socket, facts: socket.socket, request: StartWorker, sandbox: Sandbox, shown: Shown
) -> None:
    to_the_keeper, handover = keeper.split_off(sandbox, facts, request)
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this process goes, not the judge
    tool = None if sandbox.is_strict else request.tool
    top_level = os.listdir("/") if tool else []
    with handover:
        sandbox.enter(shown, handover, is_tool=bool(tool), reads_counters=bool(tool and tool.reads_counters))
    if tool is None:
        return _serve(connection, to_the_keeper, sandbox)
    for kept in (connection, to_the_keeper):
        kept.set_inheritable(True)
    handed_on = (str(connection.fileno()), str(to_the_keeper.fileno()), json.dumps(to_plain(sandbox)), *top_level)
    command = [*tool.command, *module_command(__name__), *handed_on]
    os.execvpe(command[0], command, os.environ | tool.variables)


def _serve(connection: socket.socket, to_the_keeper: socket.socket, sandbox: Sandbox) -> None:
    faulthandler.enable()
    sys.dont_write_bytecode = sys.pycache_prefix is None  # leave nothing in the user's folders
    sys.argv = ["solution"]
    for kept in (connection, to_the_keeper):
        kept.set_inheritable(False)
    channel = Channel(connection)
    session, kinds = Session(channel, Channel(to_the_keeper), sandbox), Request.__subclasses__()
    while (request := channel.receive(kinds)) is not None:
        try:
            reply = session.answer(request) or Done()
        except BaseException as error:  # SystemExit too
            reply = session.fault(error)
        session.report_files()
        channel.send(reply)


if __name__ == "__main__":
    ends = [socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:3]]
    (its_sandbox := from_plain(Sandbox, json.loads(sys.argv[3]))).enter_under_tool(sys.argv[4:])
    _serve(ends[0], ends[1], its_sandbox)
