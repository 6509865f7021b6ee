"""What `--server` and `serve` say to each other.

`GET /judge` gives an `Offer`. `POST /judge` takes a `Submission` with an `id`, and answers with lines of JSON:
`{"stage": ...}` while the job is open, and then `{"record": ...}` or `{"cancelled": true}`. Posting the same again
joins the same evaluation, so a client that has lost its connection only has to repeat itself.
"""

import os
from dataclasses import dataclass, field, replace

from harness.engine.protocol.evaluating import Order
from harness.errors import UsageError
from harness.job import Job, Source
from harness.settings import SANDBOXES, Settings
from harness.system.cards import Card

ROUTE = "/judge"
HEARTBEAT_S = 15.0  # the longest that an open job's reply is silent
_FOLDER = "/from-the-client"


@dataclass(frozen=True)
class Offer:
    """What a server judges on, and its settings, which are defaults and limits."""

    card: Card
    versions: dict[str, str]
    settings: Settings
    most_memory_gib: float
    format: int = 1  # of its records. A server that does not say is from before format 2.


@dataclass(frozen=True)
class Submission:
    job: Job
    settings: Settings
    order: Order = field(default_factory=Order)
    reuse: bool = False  # an earlier record of the same job and settings will do


def token() -> str:
    return os.environ.get("HARNESS_TOKEN", "").strip()


def capped(asked: Settings, offer: Offer) -> Settings:
    """With the server's grants, and no looser sandbox and no higher limit than the server's."""
    server = offer.settings
    if asked.sanitize and server.sandbox == "strict":
        raise UsageError("--sanitize cannot run in the server's strict sandbox. Leave it out, or run on that machine.")
    return replace(
        asked,
        sandbox=max(asked.sandbox, server.sandbox, key=SANDBOXES.index),
        allow_read=server.allow_read,
        allow_env=server.allow_env,
        timeout_s=float(min(asked.timeout_s, server.timeout_s)),
        build_timeout_s=float(min(asked.build_timeout_s, server.build_timeout_s)),
        time_budget_s=float(min(asked.time_budget_s, server.time_budget_s)),
        memory_gib=float(min(asked.memory_gib, offer.most_memory_gib)) if asked.memory_gib else server.memory_gib,
        seed=server.seed if asked.seed is None else asked.seed,
        triton_interpret=asked.triton_interpret or server.triton_interpret,
    )


def with_placeholder_folders(job: Job) -> Job:
    """With placeholders for its two folders, so that it names no file of either machine."""

    def placed(source: Source, role: str) -> Source:
        return replace(source, path=f"{_FOLDER}/{role}/{os.path.basename(source.path)}") if source.path else source

    is_paired = job.problem.path == job.solution.path
    return Job(placed(job.problem, "problem"), placed(job.solution, "problem" if is_paired else "solution"))


def is_placeholder(path: str) -> bool:
    return path.startswith(f"{_FOLDER}/")
