"""Reads what `--server` posts: a job with its files and settings."""

import os
import typing
from dataclasses import fields, replace

from harness import limits
from harness.engine.protocol.evaluating import Order
from harness.errors import SettingError
from harness.job import DEFINITION, JSON, PYTHON, SHAPED, Job, Source
from harness.schedule.server.messages import Submission, with_placeholder_folders
from harness.service.capacity import Refusal
from harness.service.fields import Fields
from harness.settings import Settings

_SETTINGS = typing.get_type_hints(Settings)
_LONGEST_NAME_BYTES, _DEEPEST = 255, 32
_FORMS = {"problem": (PYTHON, DEFINITION, SHAPED), "solution": (PYTHON, JSON)}


def submission_of(request: Fields, defaults: Settings) -> Submission:
    """Settings that it leaves out are the server's."""
    job = request.within("job")
    problem, solution = (_source(job.within(role), role) for role in ("problem", "solution"))
    order = request.get("order", Order, Order())
    if order.tool:
        raise request.fault("order.tool", "would start a program on the server. Run --ncu on that machine instead.")
    settings = _settings(request.within("settings"), defaults)
    return Submission(
        with_placeholder_folders(Job(problem, solution)), settings, order, request.get("reuse", bool, False)
    )


def _settings(given: Fields, defaults: Settings) -> Settings:
    if unknown := sorted(given.data.keys() - {field.name for field in fields(Settings)}):
        raise given.fault(
            unknown[0][:100], "is no setting of this server. Run one version of the harness on both sides."
        )
    try:
        return replace(defaults, **{name: _setting(given, name, defaults) for name in given.data})
    except SettingError as error:
        raise Refusal(400, str(error), f"settings.{error.field}") from None


def _setting(given: Fields, name: str, defaults: Settings) -> typing.Any:
    """A null precision keeps the problem's dtypes. Any other null stands for the server's setting."""
    return given.get(name, _SETTINGS[name], None if name == "precision" else getattr(defaults, name))


def _source(given: Fields, role: str) -> Source:
    if given.data.get("text") is None:
        raise given.fault("text", "is missing. Give the source as a string.")
    text, path = given.get("text", str, ""), given.get("path", str, "")
    if len(text) > limits.SOURCE_BYTES:
        raise Refusal(413, f"The {role} is larger than {limits.SOURCE_BYTES >> 20} MiB. Keep data out of the source.")
    if (form := given.get("form", str, PYTHON)) not in _FORMS[role]:
        raise given.fault("form", f"must be one of: {', '.join(_FORMS[role])}.")
    source = Source(given.get("name", str, role), text, fault=given.get("fault", str, ""))
    source = replace(source, form=form, spec=given.get("spec", str, ""))
    files = given.get("files", dict[str, str], {})
    if (path or files) and not _is_inside(os.path.basename(path)):
        raise given.fault("path", "must end in a file's name.")
    for name, content in files.items():
        if not _is_inside(name):
            raise given.fault("files", f"holds {name[:100]!r}. Give paths inside the source's own folder.")
        if not content.isascii() and max(content) > "\xff":
            raise given.fault("files", f"must hold the bytes of {name[:100]!r} as Latin-1.")
    companions, data = (given.get(name, str, "") for name in ("companions", "data"))
    return replace(source, path=path, companions=companions, files=files, data=data) if path else source


def _is_inside(path: str) -> bool:
    parts = path.split("/")
    try:
        longest_bytes = max(len(os.fsencode(part)) for part in parts)
    except UnicodeError:
        return False
    fits = len(parts) <= _DEEPEST and longest_bytes <= _LONGEST_NAME_BYTES
    return fits and "\0" not in path and {"", ".", ".."}.isdisjoint(parts)
