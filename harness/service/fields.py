"""Reads a request's JSON, and names the field at fault."""

import json
from typing import Any, TypeVar

from harness.plain import from_plain
from harness.service.capacity import Refusal, malformed

T = TypeVar("T")

_KINDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false", dict: "an object"}
_LONGEST_ID = 100


class Fields:
    """One JSON object. A null counts as absent."""

    def __init__(self, data: Any, name: str = "") -> None:
        if not isinstance(data, dict):
            raise malformed(name or "body", "must be a JSON object.")
        self.data: dict[str, Any] = data
        self._prefix = f"{name}." if name else ""

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            return cls(json.loads(body))
        except (ValueError, RecursionError) as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.", "body") from None

    def fault(self, name: str, complaint: str) -> Refusal:
        return malformed(self._prefix + name, complaint)

    def get(self, name: str, kind: type[T], default: T) -> T:
        if (value := self.data.get(name)) is None:
            return default
        try:
            return from_plain(kind, value)
        except ValueError as error:
            complaint = f"must be {_KINDS[kind]}." if kind in _KINDS else f"is malformed: {error}."
            raise self.fault(name, complaint) from None

    def text(self, name: str) -> str:
        if not (text := self.get(name, str, "")):
            raise self.fault(name, "is missing or empty. Give a string.")
        return text

    def id(self, name: str) -> str:
        if len(text := self.text(name)) > _LONGEST_ID or not text.isprintable():
            raise self.fault(name, f"must be 1 to {_LONGEST_ID} printable characters.")
        return text

    def within(self, name: str) -> "Fields":
        return Fields({} if self.data.get(name) is None else self.data[name], self._prefix + name)
