"""The routes. docs/training.md describes them."""

import asyncio
import json
import sqlite3
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import psutil
from aiohttp import web

from harness.plain import to_plain
from harness.schedule.evaluator import card_states
from harness.schedule.ledger import Entry
from harness.schedule.server import messages
from harness.service import own_route
from harness.service.access import Access
from harness.service.capacity import Limits, Refusal
from harness.service.fields import Fields
from harness.service.kernelgym_reply import iso, result_reply, status_reply
from harness.service.kernelgym_request import request_of
from harness.service.queue import Posting, Prepared, Queue, cannot_keep_tasks
from harness.service.tasks import Judging

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
_CODES = {413: "RESOURCE_ERROR", 429: "RESOURCE_ERROR", 503: "SYSTEM_ERROR"}
_HEADERS = {401: {"WWW-Authenticate": 'Basic realm="kernel-harness"'}, 429: {"Retry-After": "2"}}


class _UntilClosed(web.StreamResponse):
    """A reply whose body ends with its connection, so that it is a whole 200 from the moment its headers are sent.

    KernelGYM's client fails a sample whose POST breaks. It ignores the body and polls, so this way it outlasts a kill.
    """

    _length_check = False  # as in aiohttp's own WebSocketResponse


class Routes:
    def __init__(self, queue: Queue, judging: Judging, access: Access, limits: Limits) -> None:
        self._queue, self._judging, self._access, self._limits = queue, judging, access, limits
        self._started_s = time.monotonic()

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
            try:
                if request.path != "/health":
                    self._access.check(request)
                return await handler(request)
            except Refusal as refusal:
                return _refused(refusal)
            except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
                return _refused(Refusal(error.status, "There is no such route. docs/training.md lists them."))
            except sqlite3.Error as error:
                return _refused(Refusal(503, cannot_keep_tasks(error)))

        application = web.Application(middlewares=[guard], client_max_size=self._limits.body_bytes)
        application.add_routes(
            [
                web.get("/health", self._health),
                web.post("/evaluate", self._evaluate),
                web.post("/evaluate/batch", self._batch),
                web.get("/status/{id:.+}", self._status),
                web.get("/results/{id:.+}", self._results),
                web.delete("/tasks/{id:.+}", self._cancel),
                web.get(messages.ROUTE, self._offer),
                web.post(messages.ROUTE, self._judge),
            ]
        )
        return application

    async def _health(self, _: web.Request) -> web.Response:
        cards, counts = card_states(self._judging.evaluator), self._queue.counts()
        fault = self._queue.fault() or "Every card has failed." * all(card.has_failed for card in cards)
        health = {
            "status": "unhealthy" if fault else "healthy",
            "error": fault or None,
            "timestamp": iso(time.time()),
            "gpu_status": {
                card.label: {"name": card.name, "available": not card.has_failed, "running": card.running}
                for card in cards
            },
            "queue_status": counts,
            "memory_usage": {"server_bytes": psutil.Process().memory_info().rss},
            "active_tasks": counts["pending"] + counts["processing"],
            "total_processed": self._queue.finished,
            "uptime": time.monotonic() - self._started_s,
        }
        return web.json_response(health, status=503 if fault else 200)

    async def _evaluate(self, request: web.Request) -> web.StreamResponse:
        (entry,) = self._queue.accept([await self._read(request, self._prepare)])
        if not entry.is_open or "respond-async" in request.headers.get("Prefer", ""):
            return web.json_response(await self._result(entry))
        return await _reply_when_ready(request, lambda: self._result_at_the_end(entry))

    async def _batch(self, request: web.Request) -> web.StreamResponse:
        submitted_at = iso(time.time())
        batch_id, tasks = await self._read(request, self._prepare_batch)
        entries = self._queue.accept(tasks)

        async def summary() -> dict[str, Any]:
            results = await asyncio.gather(*map(self._result_at_the_end, entries))
            completed = sum(result["status"] == "completed" for result in results)
            still_open = sum(result["status"] in ("pending", "processing") for result in results)
            return {
                "batch_id": batch_id,
                "total_tasks": len(results),
                "completed_tasks": completed,
                "failed_tasks": len(results) - completed - still_open,
                "results": results,
                "batch_status": "processing" if still_open else "completed",
                "submitted_at": submitted_at,
                "completed_at": None if still_open else iso(time.time()),
            }

        return await _reply_when_ready(request, summary)

    async def _status(self, request: web.Request) -> web.Response:
        entry = self._queue.entry(request.match_info["id"])
        return web.json_response(await asyncio.to_thread(status_reply, entry, self._queue.position(entry)))

    async def _results(self, request: web.Request) -> web.Response:
        if (entry := self._queue.entry(request.match_info["id"])).is_open:
            raise Refusal(404, f"The task {entry.task_id} has no result yet. Poll its /status until it ends.")
        return web.json_response(await self._result(entry))

    async def _cancel(self, request: web.Request) -> web.Response:
        self._queue.cancel(request.match_info["id"])
        return web.json_response({"message": f"The task {request.match_info['id']} is cancelled."})

    async def _offer(self, _: web.Request) -> web.Response:
        return web.json_response(to_plain(await asyncio.to_thread(self._judging.renewed_offer)))

    async def _judge(self, request: web.Request) -> web.StreamResponse:
        def prepare(given: Fields) -> tuple[str, Prepared]:
            return given.id("id"), self._queue.prepare(own_route.submission_of(given, self._judging.offer.settings))

        task_id, prepared = await self._read(request, prepare)
        reply = web.StreamResponse(headers={"Content-Type": "application/x-ndjson", "X-Accel-Buffering": "no"})
        if request.transport is None or request.transport.is_closing():
            return reply  # its client has given up, and may have sent its DELETE already
        (accepted,) = self._queue.accept([Posting(task_id, prepared)])
        with suppress(ConnectionError):
            await reply.prepare(request)
            async for entry, stage in self._queue.follow(accepted):
                if record := entry.record_json():
                    await reply.write(b'{"record":' + record + b"}\n")
                else:
                    line = {"stage": stage} if entry.is_open else {"cancelled": True}
                    await reply.write(f"{json.dumps(line)}\n".encode())
        return reply

    async def _read(self, request: web.Request, parse: Callable[[Fields], Any]) -> Any:
        most = self._limits.body_bytes
        too_large = Refusal(413, f"The request is larger than the server's {most / 2**20:g} MiB. Send fewer files.")
        if (request.content_length or 0) > most:
            raise too_large
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise too_large from None
        except (web.RequestPayloadError, ConnectionError):
            raise Refusal(400, "The body was cut short, or wrongly encoded. Send it again.", "body") from None
        return await self._judging.in_thread(lambda: parse(Fields.parse(body)))

    def _prepare(self, given: Fields) -> Posting:
        asked = request_of(given, self._judging.offer.settings)
        return Posting(asked.task_id, self._queue.prepare(asked.submission), asked.refresh)

    def _prepare_batch(self, given: Fields) -> tuple[str, list[Posting]]:
        batch_id, tasks = given.id("batch_id"), given.data.get("tasks")
        if not (isinstance(tasks, list) and tasks):
            raise given.fault("tasks", "must be a list of one or more requests.")
        if len(tasks) > self._limits.queue:
            raise Refusal(413, f"The batch is longer than the queue's {self._limits.queue}. Split it.", "tasks")
        return batch_id, [self._prepare(Fields(task, f"tasks[{index}]")) for index, task in enumerate(tasks)]

    async def _result(self, entry: Entry) -> dict[str, Any]:
        return await asyncio.to_thread(result_reply, entry, self._queue.position(entry))

    async def _result_at_the_end(self, entry: Entry) -> dict[str, Any]:
        async for now, _ in self._queue.follow(entry):
            entry = now
        return await self._result(entry)


async def _reply_when_ready(
    request: web.Request, answer: Callable[[], Awaitable[dict[str, Any]]]
) -> web.StreamResponse:
    reply = _UntilClosed(headers={"Content-Type": "application/json"})
    reply.force_close()
    with suppress(ConnectionError):  # the task goes on without its client
        await reply.prepare(request)
        await reply.write(json.dumps(await answer()).encode())
    return reply


def _refused(refusal: Refusal) -> web.Response:
    """With the fields of KernelGYM's two kinds of error."""
    code = _CODES.get(refusal.status, "VALIDATION_ERROR")
    body = {
        "error": HTTPStatus(refusal.status).phrase,
        "message": str(refusal),
        "detail": str(refusal),
        "field": refusal.field,
        "error_code": code,
        "task_id": None,
        "timestamp": iso(time.time()),
    }
    headers = {"X-Error-Code": code} | _HEADERS.get(refusal.status, {})
    return web.json_response(body, status=refusal.status, headers=headers)
