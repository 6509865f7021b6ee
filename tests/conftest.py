import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from harness import Evaluator, Settings
from harness.schedule.evaluator import warm_up
from harness.system import confinement
from harness.system.cards import gpus

from servers import Server
from texts import ROOT

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

_cache = pytest.StashKey[tempfile.TemporaryDirectory]()
_LONG_FILES = {"test_cases.py", "test_conduct.py", "test_invariants.py", "test_ray.py", "test_routes.py", "test_run.py"}


def pytest_configure(config):
    """Never the user's own cache, nor their server.

    Runs that share a cache wait for each other's builds to time on the CPU. So xdist's workers share only the builds.
    """
    for name in ("HARNESS_SERVER", "HARNESS_TOKEN"):
        os.environ.pop(name, None)
    if "HARNESS_CACHE_DIR" not in os.environ:
        config.stash[_cache] = tempfile.TemporaryDirectory(prefix="harness-tests-")
        os.environ["HARNESS_CACHE_DIR"] = config.stash[_cache].name
    if worker := os.environ.get("PYTEST_XDIST_WORKER"):
        root = Path(os.environ["HARNESS_CACHE_DIR"]).absolute()
        for folder in (root / "builds", root / worker):
            folder.mkdir(parents=True, exist_ok=True)
        if not (link := root / worker / "builds").exists():
            link.symlink_to(root / "builds")
        os.environ["HARNESS_CACHE_DIR"] = str(root / worker)


def pytest_unconfigure(config):
    if _cache in config.stash:
        config.stash[_cache].cleanup()


def pytest_collection_modifyitems(items):
    """The long files go first, so that no core idles while the last of them ends."""
    items.sort(key=lambda item: item.path.name not in _LONG_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpus():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def evaluator():
    """On the GPU where there is one, so that the same tests cover both devices."""
    with Evaluator(Settings(time_budget_s=0.01, timeout_s=60, seed=1)) as made:
        yield made


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    if lacking := confinement.missing():
        pytest.skip(f"serve's strict sandbox needs {lacking}")
    flags = ("--device", "cpu", "--time-budget", 0.01, "--mode", "eval")
    with Server(tmp_path_factory.mktemp("real-server"), *flags, fake=False) as made:
        yield made


@pytest.fixture(scope="session")
def scripted():
    """On the CPU, with a clock that moves only by `time.spend_us`. Its solutions are not confined."""
    with (
        pytest.MonkeyPatch.context() as patch,
        Evaluator(Settings(device="cpu", time_budget_s=0.01, seed=1, sandbox="off")) as made,
    ):
        patch.setenv("PYTHONPATH", str(ROOT / "tests" / "scripted_clock"))
        warm_up(made)
        patch.undo()
        yield made
