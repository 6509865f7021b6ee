"""Starts the server, and stops it in order."""

import asyncio
import os
import resource
import signal
from collections.abc import Callable
from contextlib import AsyncExitStack

from aiohttp import web

from harness.engine.sandbox import own_caches
from harness.errors import UsageError
from harness.record import FORMAT
from harness.report.publisher import Publisher
from harness.results.store import Store
from harness.schedule.evaluator import Evaluator
from harness.schedule.ledger import Ledger
from harness.service.access import Access
from harness.service.capacity import Limits
from harness.service.endpoints import Routes
from harness.service.queue import Queue
from harness.service.tasks import Judging

LEDGER = "tasks.sqlite3"
_BACKLOG, _DESCRIPTORS, _LAST_REPLIES_S = 4096, 65_536, 2.0
_LEAST_PAUSE_S, _PAUSE_FACTOR = 5.0, 20  # between two publishings, which so take at most a twentieth of a core
_SWEEP_S = 3600.0


async def serve(
    evaluator: Evaluator, store: Store, access: Access, port: int, limits: Limits, on_ready: Callable[[str], None]
) -> None:
    """Runs until SIGINT or SIGTERM. `on_ready` is given its URL. A second signal cuts the last publishing short."""
    _allow_many_connections()
    stopping, loop = asyncio.Event(), asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, stopping.set)
    store.folder.mkdir(parents=True, exist_ok=True)
    async with AsyncExitStack() as stack:
        machine = repr((evaluator.card.name, sorted(evaluator.versions.items()), FORMAT))
        ledger = Ledger(store.folder / LEDGER, limits.kept, machine)
        publisher = Publisher(store, least_pause_s=_LEAST_PAUSE_S, pause_factor=_PAUSE_FACTOR)
        stack.push_async_callback(_publish_last, publisher, stopping)
        if (store.folder / "records").exists():  # a server that was killed may have left some that the reports lack
            publisher.request()
        judging = Judging(evaluator, store, publisher.request)
        stack.callback(ledger.close)
        stack.callback(evaluator.close)
        stack.callback(judging.close)
        queue = Queue(judging, ledger, limits)
        application = Routes(queue, judging, access, limits).application()
        await (runner := web.AppRunner(application, access_log=None, shutdown_timeout=_LAST_REPLIES_S)).setup()
        stack.push_async_callback(runner.cleanup)
        stack.push_async_callback(queue.close)
        on_ready(await _listen(runner, access.host, port))
        stack.callback(asyncio.create_task(_sweep_caches()).cancel)
        await stopping.wait()


async def _publish_last(publisher: Publisher, stopping: asyncio.Event) -> None:
    """Another signal cuts it short."""
    stopping.clear()
    closing = asyncio.create_task(asyncio.to_thread(publisher.close))
    closing.add_done_callback(lambda _: stopping.set())
    await stopping.wait()
    publisher.abort()
    await closing


async def _sweep_caches() -> None:
    """Old caches are otherwise removed only as a run starts."""
    while True:
        await asyncio.sleep(_SWEEP_S)
        await asyncio.to_thread(own_caches.sweep)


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
