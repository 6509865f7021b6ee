"""Has a running `serve` judge. One thread holds a request open for each job, and repeats it if it breaks."""

import asyncio
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp

from harness.errors import HarnessError, UsageError
from harness.job import Job
from harness.plain import from_plain, to_plain
from harness.record import FORMAT, Record, Verdict
from harness.schedule.card_health import CardState
from harness.schedule.moving import moved, with_inputs
from harness.schedule.provenance import stamp, with_shown_paths
from harness.schedule.server import messages
from harness.schedule.server.messages import Offer, Submission
from harness.schedule.task import Task
from harness.sources.companions import with_data

T = TypeVar("T")

FIRST_CONTACT_S, RECONNECT_S = 8.0, 120.0  # how long to wait for the first reply, and for a lost server
_MOST_OPEN = 200  # requests, each of which takes a socket
_PAUSE_S, _FULL_PAUSE_S, _CANCEL_S = 0.5, 2.0, 3.0
_CONNECTION_ERRORS = (aiohttp.ClientError, asyncio.TimeoutError, OSError)
_RESTARTING = (502, 503, 504)


class Remote:
    def __init__(self, url: str) -> None:
        self._url, self._shown_url = _addresses(url)
        self._lock, self._closed = threading.Lock(), False
        self._open: dict[Task, asyncio.Task[None]] = {}
        self._last_reply_at = time.monotonic()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._run, name="server", daemon=True)
        self._thread.start()
        self._wait_for(self._connect())
        try:
            self.offer = self._wait_for(self._offer())
        except BaseException:
            self.close()
            raise
        self.card, self.versions = self.offer.card, self.offer.versions

    def submit(self, *tasks: Task) -> None:
        with self._lock:
            if self._closed:
                raise HarnessError("The evaluator is closed.")
            for task in tasks:
                self._loop.call_soon_threadsafe(self._begin, task)

    def card_states(self) -> list[CardState]:
        """Empty. The server reports its cards at /health."""
        return []

    def close(self) -> None:
        """Cancels its open jobs on the server."""
        with self._lock:
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._disconnect(), self._loop)
        if threading.current_thread() is not self._thread:
            self._thread.join(2 * _CANCEL_S)

    def _run(self) -> None:
        self._loop.run_forever()
        self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        self._loop.close()

    def _wait_for(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _connect(self) -> None:
        sends_token = messages.token() and self._url == self._shown_url  # a password in the URL comes first
        self._window = asyncio.Semaphore(_MOST_OPEN)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {messages.token()}"} if sends_token else None,
            timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=4 * messages.HEARTBEAT_S),
        )

    async def _disconnect(self) -> None:
        following = list(self._open.values())
        for task in list(self._open):
            task.settle(HarnessError("The evaluator is closed."))
        await asyncio.gather(*following, return_exceptions=True)
        await self._session.close()
        self._loop.stop()

    async def _offer(self) -> Offer:
        while True:
            try:
                timeout = aiohttp.ClientTimeout(total=FIRST_CONTACT_S)
                async with self._session.get(self._url + messages.ROUTE, timeout=timeout) as reply:
                    if reply.status in (401, 403):
                        raise await self._refusal(reply)
                    if reply.status not in _RESTARTING:
                        return self._compatible(from_plain(Offer, json.loads(await reply.read())))
                    last_error = f"HTTP {reply.status}"
            except _CONNECTION_ERRORS as error:
                last_error = _safe_message(error)
            except ValueError:
                raise UsageError(
                    f"{self._shown_url} is not this harness's server. Give the address that `serve` printed."
                ) from None
            if time.monotonic() - self._last_reply_at > FIRST_CONTACT_S:
                raise UsageError(
                    f"Cannot reach the server at {self._shown_url}: {last_error}. "
                    "Start `serve` there, or correct --server or HARNESS_SERVER."
                )
            await asyncio.sleep(_PAUSE_S)

    def _compatible(self, offer: Offer) -> Offer:
        if offer.format != FORMAT:
            older = "the server" if offer.format < FORMAT else "this one"
            raise UsageError(
                f"The server at {self._shown_url} writes records of format {offer.format}, and this harness of format "
                f"{FORMAT}, so they time in different ways. Upgrade {older}."
            )
        return offer

    def _begin(self, task: Task) -> None:
        if not self._open:
            self._last_reply_at = time.monotonic()
        following = self._open[task] = self._loop.create_task(self._follow(task))
        following.add_done_callback(lambda _: self._open.pop(task))

        def stop(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(following.cancel)

        task.future.add_done_callback(stop)

    async def _follow(self, task: Task) -> None:
        name = secrets.token_hex(16)
        async with self._window:
            try:
                task.settle(await self._request_record(task, name))
            except Exception as error:
                task.settle(error)
            except asyncio.CancelledError:
                with suppress(*_CONNECTION_ERRORS):
                    timeout = aiohttp.ClientTimeout(total=_CANCEL_S)
                    (await self._session.delete(f"{self._url}/tasks/{name}", timeout=timeout)).release()

    async def _request_record(self, task: Task, name: str) -> Record:
        job = with_inputs(Job(with_data(task.job.problem), with_data(task.job.solution)))
        sent = messages.with_placeholder_folders(job)
        body = json.dumps(to_plain(Submission(sent, task.settings, task.order, task.may_reuse)) | {"id": name}).encode()
        while True:
            last_error, pause_s = "it broke off", _PAUSE_S
            try:
                async with self._session.post(
                    self._url + messages.ROUTE, data=aiohttp.BytesPayload(body, content_type="application/json")
                ) as reply:
                    if reply.status == 200:
                        if record := await self._record(reply, task):
                            return _as_local(record, sent, task.job)
                    elif reply.status == 429:
                        self._last_reply_at, pause_s = time.monotonic(), _FULL_PAUSE_S
                    elif reply.status in _RESTARTING:
                        last_error = await _message(reply)
                    elif reply.status == 413:  # only this job fails, and the run goes on
                        row = Record(problem="", solution="", verdict=Verdict.HARNESS_ERROR)
                        return stamp(replace(row, reason=await _message(reply)), task, self.card, self.versions, 0.0)
                    else:
                        raise await self._refusal(reply)
            except _CONNECTION_ERRORS as error:
                last_error = _safe_message(error)
            if time.monotonic() - self._last_reply_at > RECONNECT_S:
                raise HarnessError(
                    f"Lost the server at {self._shown_url} for {RECONNECT_S:g} s: {last_error}. "
                    "Start it again, and run again; finished results are kept."
                )
            task.stage("waiting for the server")
            await asyncio.sleep(pause_s)

    async def _record(self, reply: aiohttp.ClientResponse, task: Task) -> Record | None:
        """None if the reply ends without one."""
        async for line in _lines(reply):
            self._last_reply_at, message = time.monotonic(), json.loads(line)
            if "record" in message:
                return from_plain(Record, message["record"])
            if message.get("cancelled"):
                raise HarnessError(f"{'/'.join(task.job.row)} was cancelled on the server. Run again.")
            if message.get("stage"):
                task.stage(message["stage"])
        return None

    async def _refusal(self, reply: aiohttp.ClientResponse) -> Exception:
        kind = UsageError if reply.status < 500 else HarnessError
        return kind(f"The server at {self._shown_url} refused: {await _message(reply)}")


def _addresses(url: str) -> tuple[str, str]:
    """The base of its routes, and the same without a password."""
    whole = (url.strip() if "://" in url else f"http://{url.strip()}").rstrip("/")
    with suppress(ValueError):
        parts = urlsplit(whole)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts.geturl(), parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()
    raise UsageError("The server's address is no HTTP URL. Give --server or HARNESS_SERVER as in http://host:8000.")


async def _lines(reply: aiohttp.ClientResponse) -> AsyncIterator[bytearray]:
    """aiohttp's own reader refuses a line as long as a record."""
    pending = bytearray()
    async for chunk in reply.content.iter_any():
        pending += chunk
        if b"\n" in chunk:
            *lines, pending = pending.split(b"\n")
            for line in lines:
                yield line


async def _message(reply: aiohttp.ClientResponse) -> str:
    try:
        return str(json.loads(await reply.read())["message"])
    except (ValueError, LookupError, TypeError):  # from a proxy
        return f"HTTP {reply.status} {reply.reason}"


def _safe_message(error: Exception) -> str:
    """Without the URL. Some of aiohttp's messages hold it, and with it the password."""
    return str(error) if isinstance(error, OSError) and str(error) else type(error).__name__


def _as_local(record: Record, sent: Job, job: Job) -> Record:
    """With this machine's paths. The server's packages and files are left out, since they cannot be watched here."""
    own = record.dependencies and tuple(found for found in record.dependencies if messages.is_placeholder(found.name))
    return with_shown_paths(moved(replace(record, dependencies=own), sent, job), job)
