"""The only module that imports Ray: it connects, and calls `node`'s functions elsewhere with this very package."""

import hashlib
import importlib
import io
import logging
import os
import pickle
import re
import socket
import sys
import tempfile
import threading
import zipfile
from collections.abc import Callable, Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from harness.errors import HarnessError, UsageError
from harness.system.paths import PACKAGE

try:
    import ray
    from ray.util.scheduling_strategies import In, NodeLabelSchedulingStrategy
except ImportError as error:
    raise UsageError("--ray needs Ray. Install it with `pip install ray`, or 'ray[client]' for ray://.") from error

Call = Any  # Ray's reference to a result that is on its way
Actor = Any

_RELEASE = tuple(map(int, re.findall(r"\d+", ray.__version__)[:2]))
_OLDEST, _LABEL_SELECTORS_SINCE = (2, 47), (2, 50)
_CONNECT_S = 5.0
# Ray would SIGKILL the fork server, which then could not end its descendants. It ends with its parent anyway.
_WORKER = {"env_vars": {"RAY_kill_child_processes_on_worker_exit": "false"}}

_lock = threading.Lock()
_owners: set["Connection"] = set()  # of the one connection that a process can have, unless the caller made it


class Lost(Exception):
    """A call gave no result: its node or its worker died, or the harness failed there."""


class Connection:
    def __init__(self, address: str) -> None:
        if _RELEASE < _OLDEST:
            raise UsageError(f"--ray needs Ray 2.47 or newer, and this is {ray.__version__}. Upgrade it on every node.")
        with _lock:
            if _owners or not ray.is_initialized():
                if not ray.is_initialized():
                    _connect(address)
                _owners.add(self)
        package = _zipped_package()
        self._package = hashlib.sha256(package).hexdigest()[:16], ray.put(package)
        self._task, self._actor = _entry_points()

    def nodes(self) -> dict[str, dict[str, float]]:
        """The resources of each live node."""
        _require_connection()
        return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}

    def task(self, nodes: Iterable[str], function: Callable[..., Any], *arguments: Any, **options: Any) -> Call:
        task = self._task.options(**_placed_on(nodes), **options)
        return task.remote(*self._package, function.__name__, pickle.dumps(arguments))

    def actor(self, node: str, **options: Any) -> Actor:
        return self._actor.options(**_placed_on([node]), **options).remote()

    def ask(self, actor: Actor, function: Callable[..., Any], *arguments: Any) -> Call:
        return actor.call.remote(*self._package, function.__name__, pickle.dumps(arguments))

    def finished(self, calls: Iterable[Call], timeout_s: float, *, wait_for_all: bool = False) -> list[Call]:
        _require_connection()
        calls = list(calls)
        return ray.wait(calls, num_returns=len(calls) if wait_for_all else 1, timeout=timeout_s)[0] if calls else []

    def result(self, call: Call) -> Any:
        try:
            return ray.get(call)
        except ray.exceptions.RayTaskError as error:
            raise Lost(str(error.cause)) from error
        except ray.exceptions.RayError as error:
            raise Lost(f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]) from error

    def cancel(self, task: Call) -> None:
        ray.cancel(task, force=True)

    def kill(self, actor: Actor) -> None:
        ray.kill(actor)

    def close(self) -> None:
        with _lock:
            if _owners == {self}:
                ray.shutdown()
            _owners.discard(self)


def _connect(address: str) -> None:
    is_client = address.startswith("ray://")
    if is_client and not find_spec("grpc"):
        raise UsageError("A ray:// address needs Ray's client. Install it with `pip install 'ray[client]'`.")
    if address != "auto":
        _require_reachable(address)
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError, ValueError, ImportError, ray.exceptions.RayError) as error:
        ray.shutdown()
        member = "" if is_client else "be one of its nodes (`ray start --address`), and "
        raise UsageError(
            f"Cannot join the Ray cluster at {address}: {error}\n"
            f"This machine must {member}have the same versions of Ray and Python."
        ) from error


def _require_reachable(address: str) -> None:
    """Raises UsageError unless a server answers at `address`. Ray itself would try for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.scheme not in ("", "ray"):
        raise UsageError(f"{address!r} is not a Ray address. Give HOST:PORT, ray://HOST:PORT or auto.")
    try:
        socket.create_connection((host, port), _CONNECT_S).close()
        if os.environ.get("RAY_USE_TLS", "0").lower() not in ("1", "true") and not _speaks_grpc(parts.netloc):
            raise OSError("something else listens there")
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"No Ray cluster answers at {address} ({error}). Give the address that `ray start --head` printed."
        ) from error


def _speaks_grpc(target: str) -> bool:
    """True also without grpcio, which `ray[client]` brings and plain `ray` lacks."""
    try:
        import grpc
    except ImportError:
        return True
    with grpc.insecure_channel(target, [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            grpc.channel_ready_future(channel).result(_CONNECT_S)
        except grpc.FutureTimeoutError:
            return False
    return True


def _require_connection() -> None:
    if not ray.is_initialized():  # or Ray's next call would start a cluster of its own
        raise HarnessError("Ray was shut down while the evaluator was open. Close the evaluator first.")


def _placed_on(nodes: Iterable[str]) -> dict[str, Any]:
    if _RELEASE >= _LABEL_SELECTORS_SINCE:
        return {"label_selector": {"ray.io/node-id": f"in({','.join(sorted(nodes))})"}, "runtime_env": _WORKER}
    return {"scheduling_strategy": NodeLabelSchedulingStrategy({_id_label(): In(*nodes)}), "runtime_env": _WORKER}


@cache
def _id_label() -> str:
    """The label that holds a node's id. Ray has renamed it."""
    node = ray.nodes()[0]
    return str(next(label for label, value in node["Labels"].items() if value == node["NodeID"]))


def _zipped_package() -> bytes:
    blob = io.BytesIO()
    with zipfile.ZipFile(blob, "w") as archive:
        for file in sorted(PACKAGE.rglob("*")):
            name = file.relative_to(PACKAGE)
            if file.is_file() and not {"__pycache__", "bundled"} & set(name.parts):
                archive.writestr(zipfile.ZipInfo(f"harness/{name}"), file.read_bytes(), zipfile.ZIP_DEFLATED)
    return blob.getvalue()


def _entry_points() -> tuple[Any, Any]:
    """Nested, so that Ray sends their code and not their names.

    Ray's `py_modules` cannot be added to a connection that the caller has made, and loses to whatever checkout a node
    has at the driver's path.
    """

    def enter(digest: str, package: bytes, function: str, arguments: bytes) -> Any:
        usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernel-harness"  # as `cache_dir`
        home = Path(os.environ.get("HARNESS_CACHE_DIR") or usual).expanduser().resolve() / "packages" / digest
        if not home.exists():
            home.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=home.parent) as scratch:
                zipfile.ZipFile(io.BytesIO(package)).extractall(draft := Path(scratch) / "draft")
                try:
                    draft.rename(home)
                except OSError:
                    if not home.exists():  # else another worker got there first
                        raise
        if sys.path[0] != str(home):
            sys.path.insert(0, str(home))
        return getattr(importlib.import_module("harness.schedule.ray.node"), function)(*pickle.loads(arguments))

    class Judge:
        def call(self, digest: str, package: bytes, function: str, arguments: bytes) -> Any:
            return enter(digest, package, function, arguments)

    return ray.remote(enter), ray.remote(Judge)
