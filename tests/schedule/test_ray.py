"""The Ray back end, on a real cluster of two nodes that listens on loopback and shares no cache."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from importlib import util
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest

from harness import UsageError
from harness.results.store import Store
from harness.sources.companions import Companions
from harness.system.cards import Card

from servers import Server, task
from texts import ROOT, command, lay_out, problem, run_eval, solution, wait_for

pytestmark = pytest.mark.skipif(not util.find_spec("ray"), reason="needs Ray: pip install ray")

PROBLEM = problem("return x * 3")
QUICK = ("--time-budget", 0.01, "--device", "cpu", "--mode", "eval")
UNCONFINED = ("--sandbox", "off")  # for solutions that leave a marker outside their own folders

# `ray start` runs the dashboard's process even without a dashboard, and that asks the clouds' metadata servers who
# they are even with usage statistics off. So the nodes are started one level down, without it.
NODE = """
import sys
from ray._private.node import Node
from ray._private.parameter import RayParams

Node.start_api_server = lambda *_, **__: None
folder, cpus, head = sys.argv[1:]
parameters = RayParams(
    gcs_address=head or None, node_ip_address="127.0.0.1", temp_dir=folder, num_cpus=int(cpus), num_gpus=0,
    memory=8 << 30, object_store_memory=100 << 20, include_dashboard=False, no_monitor=True, include_log_monitor=False,
    min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0,
)
print("address", Node(parameters, head=not head).gcs_address, flush=True)
sys.stdin.read()
"""


class Node:
    def __init__(self, name, folder, environment, cpus, head=""):
        self.cache = folder / "cache"
        self.process = psutil.Popen(
            [sys.executable, "-c", NODE, str(folder), str(cpus), head],
            env=environment | {"HARNESS_CACHE_DIR": str(self.cache), "NODE_NAME": name},
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self.address = next(line for line in self.process.stdout if line.startswith("address ")).split()[1]

    def processes(self):
        return [self.process, *self.process.children(recursive=True)] if is_alive(self.process) else []

    def builds(self):
        return {path.parent.name: path.read_text() for path in self.cache.glob("**/builds/entries/*/build.json")}

    def kill(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.communicate()


class Nodes:
    """The head has a CPU for its judge. The other node has a second one, so every build runs there."""

    def __init__(self, folders):
        self.folders = folders
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        self.environment = inherited | {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for staying on loopback
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_enable_metrics_collection": "0",
            "RAY_worker_niceness": "0",
            "RAY_health_check_initial_delay_ms": "0",
            "RAY_health_check_period_ms": "500",
        }
        self.head, self.other = Node("head", folders(), self.environment, 1), None

    def replenish(self):
        if self.other is None or not is_alive(self.other.process):
            self.other = Node("other", self.folders(), self.environment, 2, self.head.address)

    def flags(self, folder, **solutions):
        return [*lay_out(folder, PROBLEM, **solutions), *QUICK, "--ray", self.head.address]

    def harness_processes(self):
        found = []
        for process in (*self.head.processes(), *self.other.processes()):
            with contextlib.suppress(psutil.Error):
                found += [process] if "harness.engine.fork_server" in process.cmdline() else []
        return found


@pytest.fixture(scope="module")
def started():
    with contextlib.ExitStack() as stack:
        # Not pytest's folders: their names are too long for Ray's sockets.
        nodes = Nodes(lambda: Path(stack.enter_context(TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True))))
        yield nodes
        for node in filter(None, (nodes.other, nodes.head)):
            if is_alive(node.process):
                node.kill()


@pytest.fixture
def nodes(started):
    started.replenish()
    return started


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def records(folder):
    found = Store(folder / "results").read().records
    assert len({record.solution for record in found}) == len(found)
    return {record.solution: record for record in found}


@contextlib.contextmanager
def running(nodes, flags):
    with psutil.Popen(command(*flags), env=nodes.environment, stdout=subprocess.PIPE) as run:
        try:
            yield run
        finally:
            if run.poll() is None:
                run.kill()


@pytest.mark.slow
def test_one_node_builds_and_another_judges(nodes, tmp_path):
    top = f"""
        import os, harness, scaling
        from torch.utils.cpp_extension import load_inline
        assert not harness.__file__.startswith({str(ROOT)!r}) and not scaling.__file__.startswith({str(tmp_path)!r})
        assert os.environ.get("OMP_NUM_THREADS") == {os.environ.get("OMP_NUM_THREADS")!r}
        source = '''
        #include <pybind11/pybind11.h>
        #include "factor.h"
        PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {{ m.def("factor", [] {{ return FACTOR; }}); }}
        '''
        built = load_inline("factor", source, no_implicit_headers=True, extra_include_paths=[os.path.dirname(__file__)])
    """
    forward = "assert os.environ['NODE_NAME'] == 'head'\nreturn scaling.scale(x, built.factor())"
    flags = nodes.flags(tmp_path, compiled=solution(forward, top))
    folder = tmp_path / "solutions" / "p"
    (folder / "factor.h").write_text("#define FACTOR 3\n")
    (folder / "scaling").mkdir()
    (folder / "scaling" / "__init__.py").write_text("def scale(x, factor):\n    return x * factor\n")

    done = run_eval(*flags, "--allow-env", "NODE_NAME", folder / "compiled.py", env=nodes.environment, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    record = records(tmp_path)["compiled"]
    assert record.verdict == "correct", (record.reason, record.log)
    assert (record.problem_path, record.solution_path) == ("problems/p.py", "solutions/p/compiled.py")
    (build,) = record.builds
    assert build.cached and nodes.head.builds()[build.key] == nodes.other.builds()[build.key]  # down to the seconds
    wait_for(lambda: not nodes.harness_processes())


@pytest.mark.slow
def test_a_solutions_own_failures_stand_and_retries_run_out(nodes, tmp_path):
    imports = "import os, psutil"
    ray_worker = "next(p for p in psutil.Process().parents() if p.cmdline()[0].startswith('ray::'))"
    flags = nodes.flags(
        tmp_path,
        raises=solution("raise ValueError('no')"),
        kills_itself=solution("os.kill(os.getpid(), 9)", imports),
        kills_its_judge=solution(f"{ray_worker}.kill()\ntime.sleep(60)", imports + ", time"),
        right=solution("return x + x + x"),
    )
    assert run_eval(*flags, *UNCONFINED, env=nodes.environment).returncode == 1
    found = records(tmp_path)
    assert {name: record.verdict for name, record in found.items()} == {
        "raises": "runtime_error",
        "kills_itself": "crashed",
        "kills_its_judge": "harness_error",
        "right": "correct",
    }
    assert str(tmp_path / "solutions" / "p" / "raises.py") in found["raises"].log
    assert "3 times" in found["kills_its_judge"].reason and found["kills_its_judge"].versions == found["right"].versions


def stalling(marker):
    """Stalls on the other node, with a daemon of its own. On the head it waits for that, so that both have work."""
    return f"""
        import os, subprocess, time
        if os.environ["NODE_NAME"] == "other":
            subprocess.Popen(["sleep", "600"], start_new_session=True)
            os.symlink(str(os.getpid()), {str(marker)!r})
            time.sleep(600)
        while not os.path.islink({str(marker)!r}):
            time.sleep(0.05)
    """


@pytest.mark.slow
def test_a_killed_run_leaves_no_process_on_the_nodes(nodes, tmp_path):
    text = solution("return x * 3", stalling(marker := tmp_path / "stalled"))
    with running(nodes, [*nodes.flags(tmp_path, a=text, b=text), *UNCONFINED]) as run:
        wait_for(lambda: marker.is_symlink() or run.poll() is not None)
        left = [*nodes.harness_processes(), *psutil.Process(int(os.readlink(marker))).children()]
        assert "sleep" in [process.name() for process in left]
    wait_for(lambda: not any(map(is_alive, left)))


@pytest.mark.slow
@pytest.mark.parametrize("first_sign", [signal.SIGKILL, signal.SIGBUS])
def test_a_node_killed_midway_is_no_solutions_verdict(nodes, tmp_path, first_sign):
    top = stalling(marker := tmp_path / "stalled")
    right, wrong = solution("return x * 3", top), solution("return x", top)
    with running(nodes, [*nodes.flags(tmp_path, a=right, b=right, c=wrong, d=right), *UNCONFINED, "--json"]) as run:
        wait_for(lambda: marker.is_symlink() or run.poll() is not None)
        os.kill(int(os.readlink(marker)), first_sign)
        time.sleep(0.5)  # for the judge to report a crash
        nodes.other.kill()
        assert len(json.loads(run.communicate(timeout=240)[0])["results"]) == 4 and run.returncode == 0
    verdicts = {name: record.verdict for name, record in records(tmp_path).items()}
    assert verdicts == {"a": "correct", "b": "correct", "c": "incorrect", "d": "correct"}


@pytest.mark.slow
def test_a_server_spans_the_cluster_and_takes_a_failed_card_out(nodes, tmp_path):
    faulty = {"PYTHONPATH": str(ROOT / "tests" / "faulty_card"), "FAULTY_CARD": "out of memory"}
    nodes.other.kill()
    nodes.other = Node("faulty", nodes.folders(), nodes.environment | faulty, 1, nodes.head.address)
    flags = (*QUICK, *UNCONFINED, "--check-only", "--ray", nodes.head.address)
    try:
        with Server(tmp_path, *flags, fake=False, **nodes.environment) as server:
            for batch in range(20):  # until the faulty node has had its turn
                tasks = [task(f"{batch}.{n}", solution(f"return x.relu()  # {batch} {n}")) for n in range(2)]
                reply = server.call("/evaluate/batch", {"batch_id": "b", "tasks": tasks})[1]
                assert [result["correctness"] for result in reply["results"]] == [True, True]
                cards = [card["available"] for card in server.call("/health")[1]["gpu_status"].values()]
                if not all(cards):
                    break
            assert sorted(cards) == [False, True] and server.stop(signal.SIGINT) == 0
    finally:
        nodes.other.kill()


@pytest.mark.slow
def test_a_job_gives_up_when_others_hold_what_its_judge_needs(nodes):
    script = f"""
import ray
from harness import Evaluator, Settings
from harness.schedule.ray import cluster

cluster._WITHOUT_JUDGE_S = 1
ray.init({nodes.head.address!r})
ray.get(ray.util.placement_group([{{"CPU": 1}}] * 3).ready())
with Evaluator(Settings(device="cpu"), ray="auto") as evaluator:
    record = evaluator.evaluate({PROBLEM!r}, "")
print(record.verdict.value, record.reason)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], env=nodes.environment, cwd=ROOT, capture_output=True, text=True, timeout=240
    )
    assert "harness_error no node had a free" in done.stdout and "ray status" in done.stdout, done.stderr


def test_a_client_address_needs_the_client(monkeypatch):
    from harness import Evaluator

    monkeypatch.setattr("harness.schedule.ray.connection.find_spec", lambda _: None)
    with pytest.raises(UsageError, match=r"ray\[client\]"):
        Evaluator(ray="ray://127.0.0.1:1")


@pytest.mark.slow
def test_a_wrong_address_is_a_usage_error():
    from harness import Evaluator

    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as stranger:
        closed.bind(("127.0.0.1", 0))
        threading.Thread(target=lambda: stranger.accept()[0].close(), daemon=True).start()
        for taken in (closed, stranger):
            with pytest.raises(UsageError, match="No Ray cluster answers"):
                Evaluator(ray=f"127.0.0.1:{taken.getsockname()[1]}")
    for address in ("", "local", "127.0.0.1", "127.0.0.1:port", "http://127.0.0.1:0"):
        with pytest.raises(UsageError, match="not a Ray address"):
            Evaluator(ray=address)


def test_without_ray_the_error_says_what_to_install(tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    flags = lay_out(tmp_path, PROBLEM, a=solution("return x"))
    done = run_eval(*flags, "--ray", "127.0.0.1:0", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert done.returncode == 2 and "pip install ray" in done.stderr


def test_a_run_uses_the_commonest_card_with_one_set_of_versions():
    from harness.schedule.ray.offers import choose

    old, new = {"torch": "2.11"}, {"torch": "2.14"}
    cpu, a100, h100 = Card("cpu", "Xeon", "9.0"), Card("cuda", "A100", "8.0"), Card("cuda", "H100", "9.0")
    offers = {
        "head": [(cpu, new)],
        "a": [(cpu, new), *[(a100, new)] * 3],
        "h_old": [(cpu, old), *[(h100, old)] * 2],
        "h_new": [(cpu, new), *[(h100, new)] * 8],
    }
    resources = {name: {"CPU": 8, "GPU": gpus} for name, gpus in zip(offers, (0, 3, 2, 2), strict=True)}
    assert choose(offers, resources, "auto") == (a100, new)  # Ray was given only two of the eight
    assert choose(offers, resources, "cpu") == (cpu, new)
    assert choose({"head": offers["head"]}, resources, "auto") == (cpu, new)
    with pytest.raises(UsageError, match="--device cuda"):
        choose({"head": offers["head"]}, resources, "cuda")


def test_companions_travel_with_those_that_they_import(tmp_path):
    files = {
        "_shared.py": b"import os.path as p, far",
        "far.py": b"import near",
        "near.py": b"import far",
        "kernels/k.cu": b"\xff",
    }
    for name, content in (files | {"another_solution.py": b""}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    assert Companions(tmp_path).contents("load('k', [here / 'kernels/k.cu'])") == files
