"""The bounds of a server, and the exception that refuses a request."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 64 << 20
    queue: int = 10_000  # distinct evaluations that wait or run
    queue_bytes: int = 2 << 30  # of their sources and files
    kept: int = 200_000  # task ids that are answered; the oldest finished ones go first


class Refusal(Exception):
    """Becomes a reply with this HTTP status. The message names the cause and the fix."""

    def __init__(self, status: int, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.status, self.field = status, field


def malformed(field: str, complaint: str) -> Refusal:
    return Refusal(400, f"`{field}` {complaint}", field)
