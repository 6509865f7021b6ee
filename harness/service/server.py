"""Starts the server, and stops it in order."""

import asyncio
import os
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

from aiohttp import web

from harness.errors import UsageError
from harness.results.store import Store
from harness.schedule.evaluator import Evaluator
from harness.service.access import Access
from harness.service.capacity import Limits
from harness.service.endpoints import Routes
from harness.service.ledger import Ledger
from harness.service.queue import Queue
from harness.service.tasks import Judging
from harness.service.upkeep import Upkeep

LEDGER = "tasks.sqlite3"
_BACKLOG, _DESCRIPTORS, _LAST_REPLIES_S = 4096, 65_536, 2.0


async def serve(
    evaluator: Evaluator, store: Store, access: Access, port: int, limits: Limits, on_ready: Callable[[str], None]
) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` is given its URL. A second signal cuts the last publishing short."""
    _allow_many_connections()
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    store.folder.mkdir(parents=True, exist_ok=True)
    judging = Judging(evaluator, store)
    upkeep = Upkeep(judging)
    async with AsyncExitStack() as stack:
        stack.callback((ledger := Ledger(store.folder / LEDGER, limits.kept)).close)
        stack.callback(evaluator.close)
        stack.callback(judging.close)
        queue = Queue(judging, ledger, limits)
        application = Routes(queue, judging, access, limits).application()
        await (runner := web.AppRunner(application, access_log=None, shutdown_timeout=_LAST_REPLIES_S)).setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(queue.close)
        on_ready(await _listen(runner, access.host, port))
        await _until(stopping, asyncio.create_task(upkeep.repeat()))
    stopping.clear()
    last = asyncio.create_task(upkeep.once())
    last.add_done_callback(lambda _: stopping.set())
    await _until(stopping, last)


async def _until(event: asyncio.Event, work: "asyncio.Task[None]") -> None:
    await event.wait()
    work.cancel()
    with suppress(asyncio.CancelledError):
        await work


async def _listen(runner: web.AppRunner, host: str, port: int) -> str:
    try:
        await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
    except OSError as error:
        why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
        raise UsageError(f"Cannot listen on port {port} of {host}: {why}. Give another --port or --host.") from None
    return f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"


def _allow_many_connections() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
