"""A worker's life: answer requests until the judge hangs up."""

import contextlib
import faulthandler
import sys
import typing
from functools import cache
from pathlib import Path
from typing import Any

import torch.utils.cpp_extension  # noqa: F401 (imported in the fork server, so that no worker waits for it)

from harness.plain import from_plain, to_plain
from harness.process.channel import Channel
from harness.worker.session import Session


def serve(channel: Channel, staging_descriptor: int) -> None:
    faulthandler.enable()
    sys.dont_write_bytecode = sys.pycache_prefix is None  # leave nothing in the user's folders
    sys.argv = ["solution"]
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, this process goes, not the judge
    session = Session(channel, staging_descriptor)
    while (request := channel.receive()) is not None:
        name = request.pop("request")
        arguments = {key: from_plain(_annotations(name)[key], value) for key, value in request.items()}
        try:
            reply = {"result": to_plain(getattr(session, name)(**arguments))}
        except BaseException as error:  # SystemExit too
            reply = {"fault": to_plain(session.fault(error))}
        channel.send(reply)


@cache
def _annotations(request: str) -> dict[str, Any]:
    return typing.get_type_hints(getattr(Session, request))
