"""Reads a JSON or YAML object field by field, so that an error names the field."""

import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

_REQUIRED: Any = object()
_KINDS = {str: "a string", int: "a whole number", float: "a number", bool: "true or false"}
_KINDS |= {list: "a list", dict: "an object"}


class Malformed(ValueError):
    """The message names the field and the fix, but not the file."""


@dataclass(frozen=True)
class Fields:
    """A null counts as absent. Unknown fields are ignored, as the suites ignore them."""

    data: dict[str, Any]
    path: str = ""

    @classmethod
    def of(cls, data: Any, path: str = "") -> "Fields":
        if not isinstance(data, dict):
            raise Malformed(f"{f'`{path}`' if path else 'it'} is {_shown(data)}. Give an object")
        return cls(data, path)

    @classmethod
    def parsed(cls, text: str) -> "Fields":
        try:
            return cls.of(json.loads(text))
        except json.JSONDecodeError as error:
            raise Malformed(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg})") from None
        except RecursionError:
            raise Malformed("it is nested too deeply") from None

    def fault(self, name: str, why: str) -> Malformed:
        return Malformed(f"`{self._path_of(name)}` {why}")

    def get(self, name: str, kind: type, default: Any = _REQUIRED) -> Any:
        """A whole number will do for a float, and a string must not be empty."""
        if (value := self.data.get(name)) is None or value == "":
            if default is _REQUIRED:
                raise self.fault(name, f"is missing. Give {_KINDS[kind]}")
            return default
        if type(value) is not kind and (kind, type(value)) != (float, int):
            raise self.fault(name, f"is {_shown(value)}. Give {_KINDS[kind]}")
        return value

    def size(self, name: str) -> int:
        value = self.get(name, float if isinstance(self.data.get(name), float) else int)
        if value < 0 or value % 1 != 0:
            raise self.fault(name, f"is {value}. Give a whole number that is not negative")
        return int(value)

    def choice(self, name: str, allowed: Collection[str], default: Any = _REQUIRED) -> str:
        if (value := self.get(name, str, default)) != default and value not in allowed:
            raise self.fault(name, f"is {_shown(value)}. Choose one of: {', '.join(allowed)}")
        return str(value)

    def strings(self, name: str, default: Any = _REQUIRED) -> tuple[str, ...]:
        values = self.get(name, list, default)
        for position, value in enumerate(values):
            if not isinstance(value, str):
                raise self.fault(f"{name}[{position}]", f"is {_shown(value)}. Give a string")
        return tuple(values)

    def within(self, name: str, default: Any = _REQUIRED) -> "Fields":
        return Fields(self.get(name, dict, default), self._path_of(name))

    def members(self) -> Iterator[tuple[str, "Fields"]]:
        """For an object of objects."""
        return ((name, Fields.of(value, self._path_of(name))) for name, value in self.data.items())

    def entries(self, name: str) -> list["Fields"]:
        """For a list of objects."""
        return [Fields.of(value, f"{self._path_of(name)}[{at}]") for at, value in enumerate(self.get(name, list))]

    def _path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name


def _shown(value: Any) -> str:
    text = json.dumps(value, default=str)
    return text if len(text) <= 60 else f"{text[:57]}..."
