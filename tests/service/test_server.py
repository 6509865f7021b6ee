"""The server's queue, limits, access and restarts, with a fake back end."""

import base64
import http.client
import json
import signal
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from harness.cli.main import main
from harness.results.store import Store
from harness.schedule.ledger import Ledger

from servers import PROBLEM, Server, sample, task
from texts import wait_for


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), "--timeout", 50, "--memory", 2, "--max-body", 12) as made:
        yield made


def job(name, **solution):
    return {"id": name, "job": {"problem": {"text": PROBLEM}, "solution": {"text": sample(name)} | solution}}


def test_a_post_is_held_until_its_result(server):
    status, result = server.evaluate("a/b c", sample("plain"))
    assert (status, result["status"], result["correctness"], result["error_message"]) == (200, "completed", True, None)
    assert (result["speedup"], result["kernel_runtime"], result["reference_runtime"]) == pytest.approx((2, 0.4, 0.8))
    assert server.call("/results/a/b%20c") == (200, result)
    compiled = server.evaluate("compiled", sample("plain"), reference_backend="torch-compile")[1]
    assert (compiled["speedup"], compiled["reference_runtime"]) == pytest.approx((1, 0.4))
    assert (result["metadata"]["baseline"], compiled["metadata"]["baseline"]) == ("eager", "torch_compile")


def test_equal_requests_are_judged_once_unless_a_refresh_is_asked_for(server):
    code = sample("equal", holds=True)
    assert all(server.post(f"equal{n}", code)[0] == 200 for n in range(5))
    wait_for(lambda: server.call("/status/equal4")[1]["status"] == "processing")
    assert server.call("/results/equal4")[0] == 404 and server.call("/health")[1]["queue_status"]["processing"] == 1
    server.release("equal")
    assert {server.result(f"equal{n}")["status"] for n in range(5)} == {"completed"}
    assert server.evaluate("equal5", code)[1]["correctness"] and server.events("equal") == ["started"]
    server.evaluate("equal5", code, force_refresh=True)
    server.evaluate("equal6", code, timeout=20)
    assert server.events("equal") == ["started"] * 3


def test_a_fault_of_the_machine_is_not_reused(server):
    for name in ("fault1", "fault2", "fault2"):
        assert server.evaluate(name, sample("fault", "harness_error"))[1]["error_code"] == "SYSTEM_ERROR"
    assert len(server.events("fault")) == 3


def test_a_known_id_with_other_code_never_gets_the_old_result(server):
    assert server.evaluate("known", sample("first"))[1]["correctness"]
    assert server.post("known", sample("second", "incorrect", holds=True))[1]["correctness"] is None
    assert server.post("known", sample("third"))[0] == 409
    server.release("second")
    assert "it is second" in server.result("known")["error_message"]


def test_cancelling_ends_an_evaluation_once_no_task_wants_it(server):
    code = sample("shared", holds=True)
    server.post("kept", code)
    with ThreadPoolExecutor() as pool:
        held = pool.submit(server.evaluate, "dropped", code)
        wait_for(lambda: server.events("shared") and server.call("/tasks/dropped", method="DELETE")[0] == 200)
        assert held.result()[1]["status"] == "cancelled"
    assert server.call("/status/kept")[1]["status"] == "processing"
    assert [server.call("/tasks/kept", method="DELETE")[0] for _ in range(2)] == [200, 404]
    wait_for(lambda: server.events("shared") == ["started", "cancelled"])
    server.release("shared")
    assert server.evaluate("kept", code)[1]["status"] == "completed"


def test_a_batch_keeps_its_order_and_is_refused_whole(server):
    tasks = [task("b1", sample("b1", "compile_error")), task("b2", sample("b2"))]
    status, refusal = server.call("/evaluate/batch", {"batch_id": "b", "tasks": [*tasks, {"task_id": "b3"}]})
    assert (status, refusal["field"], server.call("/status/b1")[0]) == (400, "tasks[2].reference_code", 404)
    reply = server.call("/evaluate/batch", {"batch_id": "b", "tasks": tasks})[1]
    assert [result["status"] for result in reply["results"]] == ["failed", "completed"]
    assert (reply["completed_tasks"], reply["failed_tasks"], reply["batch_status"]) == (1, 1, "completed")


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        ("/evaluate", b'{"task_id": ', "body"),
        ("/evaluate", b"\xff\xfe\xfd", "body"),
        ("/evaluate", b"[" * 100_000, "body"),
        ("/evaluate", [], "body"),
        *(
            ("/evaluate", task("t", "code") | {name: value}, name)
            for name, values in {
                "task_id": (None, 7, "x" * 101, "\ud800"),
                "kernel_code": (None, "", ["a"]),
                "reference_code": (None,),
                "timeout": ("soon", 0, True, float("nan"), 10**400),
                "entry_point": ("a; import os", "class"),
                "num_perf_trials": ("many",),
                "workflow": ("kernel_simple",),
            }.items()
            for value in values
        ),
        ("/judge", {"id": "t"}, "job.problem.text"),
        ("/judge", job("t") | {"settings": {"mode": "all"}}, "settings.mode"),
        ("/judge", job("t") | {"settings": {"sizes": "3"}}, "settings.sizes"),
        ("/judge", job("t") | {"settings": {"timeout": 3}}, "settings.timeout"),
        ("/judge", job("t") | {"settings": {"device": "cpu"}}, "settings"),
        ("/judge", job("t") | {"settings": {"sanitize": True, "sandbox": "auto"}}, "settings"),
        ("/judge", job("t") | {"order": {"tool": {"command": ["true"], "variables": {}}}}, "order.tool"),
        ("/judge", job("t", path="a/.."), "job.solution.path"),
        *(
            ("/judge", job("t", path="a.py", files=files), "job.solution.files")
            for files in ({"../b.py": ""}, {"/b.py": ""}, {"b\0": ""}, {"b": "\u0100"}, {"b": 1})
        ),
    ],
    ids=lambda value: str(value)[:24].encode("ascii", "replace").decode(),
)
def test_a_malformed_request_gets_400_with_its_field(server, path, body, field):
    status, refusal = server.call(path, body)
    assert (status, refusal["field"], refusal["error_code"]) == (400, field, "VALIDATION_ERROR")


def test_a_request_can_tighten_the_limits_but_not_loosen_them(server):
    loose = {"sandbox": "off", "timeout_s": 1e6, "build_timeout_s": 1e6, "time_budget_s": 1e6, "memory_gib": 1e6}
    got = server.call("/judge", job("loose") | {"settings": loose})[1]["record"]["settings"]
    assert [got[name] for name in loose] == ["strict", 50, 900, 0.25, 2]
    got = server.call("/judge", job("tight") | {"settings": {"timeout_s": 5, "mode": "eval"}})[1]["record"]["settings"]
    assert (got["timeout_s"], got["mode"], got["memory_gib"]) == (5, "eval", 2)
    assert server.evaluate("long", sample("long"), timeout=10**6)[0] == 200


def test_a_request_cannot_grant_itself_files_or_variables(server):
    grants = {"allow_read": ["/"], "allow_env": ["HOME"]}
    settings = server.call("/judge", job("grants") | {"settings": grants})[1]["record"]["settings"]
    assert (settings["allow_read"], settings["allow_env"]) == ([], [])


def test_a_request_cannot_name_a_file_of_the_server(server, tmp_path):
    (tmp_path / "_private.py").write_text("kept = 1")
    sent = job("named", path=str(tmp_path / "a.py"), companions="any")
    sent["job"]["solution"]["text"] += "import _private"
    status, reply = server.call("/judge", sent)
    assert status == 200 and reply["record"]["reason"] == "it is named" and str(tmp_path) not in json.dumps(reply)
    assert server.events("named") == ["started"]


def test_a_large_body_gets_413_before_it_is_sent(server):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", "/evaluate", None, {"Content-Type": "application/json", "Content-Length": 1 << 40})
    assert connection.getresponse().status == 413
    connection.close()
    connection.request("POST", "/evaluate", iter([b" " * (1 << 20)] * 13), {"Content-Type": "application/json"})
    assert connection.getresponse().status == 413
    connection.close()
    assert server.evaluate("large", "#" * (9 << 20))[0] == 413


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://page.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Host": "page.example:8000"}, 403),
        ({"Host": "localhost.page.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
    ],
)
def test_a_web_page_cannot_submit_code(server, headers, status):
    assert server.call("/evaluate", task("page", sample("page")), headers=headers)[0] == status
    assert server.call("/status/page", headers={"Host": "localhost:1"})[0] == 404


def test_health_shows_a_failed_card(server):
    assert server.call("/health")[1]["status"] == "healthy"
    (server.folder / "card.failed").touch()
    status, health = server.call("/health")
    (server.folder / "card.failed").unlink()
    assert (status, health["gpu_status"]) == (503, {"cuda:0": {"name": "Card A", "available": False, "running": 0}})


def test_with_a_token_every_route_but_health_wants_it(tmp_path):
    def basic(pair):
        return f"Basic {base64.b64encode(pair.encode()).decode()}"

    with Server(tmp_path, HARNESS_TOKEN="open:sesame") as server:
        assert server.call("/health")[0] == 200
        for path, method in (("/evaluate", "POST"), ("/judge", "GET"), ("/tasks/a", "DELETE"), ("/other", "GET")):
            assert server.call(path, method=method)[0] == 401
        wrong = ("Bearer open", "Bearer ", "Basic ?", "Bearer é", basic("open:sesame"), "open:sesame")
        for value, status in {
            "Bearer open:sesame": 404,
            basic("x:open:sesame"): 404,
            **dict.fromkeys(wrong, 401),
        }.items():
            assert server.call("/status/a", headers={"Authorization": value, "Host": "gpu-box"})[0] == status


def test_a_batch_that_meets_a_full_queue_or_an_open_id_leaves_nothing_behind(tmp_path):
    with Server(tmp_path, "--max-queue", 2) as server:
        server.post("open", sample("open", holds=True))
        for last, status in (("second", 429), ("open", 409)):
            tasks = [task(name, sample(f"{name}-in-the-batch")) for name in ("first", last)]
            assert server.call("/evaluate/batch", {"batch_id": "b", "tasks": tasks})[0] == status
            assert server.call("/status/first")[0] == 404 and server.call("/health")[1]["active_tasks"] == 1


def test_health_fails_for_as_long_as_posts_do(tmp_path):
    with Server(tmp_path) as server:
        process = psutil.Process(server.process.pid)
        before = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (1, before[1]))
        assert server.evaluate("refused", sample("refused"))[0] == 503
        status, health = server.call("/health")
        assert status == 503 and "cannot keep its tasks" in health["error"]
        process.rlimit(psutil.RLIMIT_FSIZE, before)
        assert server.call("/health")[0] == 200 and server.evaluate("refused", sample("refused"))[1]["correctness"]


def test_a_damaged_task_ends_as_the_machines_fault_and_can_be_posted_again(tmp_path):
    with Server(tmp_path) as server:
        server.evaluate("done", sample("done"))
        server.post("open", sample("open", holds=True))
        server.stop(signal.SIGINT)
        with closing(sqlite3.connect(server.results / "tasks.sqlite3")) as database, database:
            database.execute("UPDATE evaluations SET record = substr(record, 9), submission = substr(submission, 9)")
        server.release("open")
        server.start()
        for name, code in (("done", sample("done")), ("open", sample("open", holds=True))):
            assert "damaged" in server.result(name)["error_message"]
            assert server.evaluate(name, code)[1]["correctness"]


def test_a_full_queue_gets_429_and_old_results_are_forgotten(tmp_path):
    with Server(tmp_path, "--max-queue", 2, "--keep", 4) as server:
        server.evaluate("done", sample("done"))
        assert [server.post(name, sample(name, holds=True))[0] for name in "abc"] == [200, 200, 429]
        assert server.post("done", sample("other"))[0] == 429
        assert server.call("/status/done")[1]["status"] == "cancelled"
        assert server.post("twin", sample("a", holds=True))[0] == 200
        server.release("b")
        server.result("b")
        for number in range(5):
            server.evaluate(f"n{number}", sample(f"n{number}"))
        assert [server.call(f"/status/{name}")[0] for name in ("a", "b", "n0", "n1")] == [200, 404, 404, 200]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_after_a_restart_results_are_served_and_accepted_tasks_are_finished(tmp_path, how, capsys):
    with Server(tmp_path) as server, ThreadPoolExecutor() as pool:
        before = server.evaluate("done", sample("done"))
        held = pool.submit(server.evaluate, "open", sample("open", "incorrect", holds=True))
        wait_for(lambda: server.events("open"))
        assert server.stop(how) == (0 if how == signal.SIGINT else -how)
        assert held.result()[0] == 200  # or KernelGYM's client would give the sample up
        server.release("open")
        server.start("--timeout", 7)
        assert server.call("/results/done") == before and server.events("done") == ["started"]
        assert server.result("open")["metadata"]["verdict"] == "incorrect"
        assert server.stop(signal.SIGINT) == 0 and server.errors == ""
    records = Store(server.results).read().records
    assert [(record.verdict, record.settings.timeout_s) for record in records] == [("correct", 180), ("incorrect", 7)]
    assert all(record.solution in (server.results / "results.csv").read_text() for record in records)
    assert main(["score", str(server.results)]) == 0 and "1 correct, 1 incorrect" in capsys.readouterr().out


def test_what_keeps_it_from_starting_is_named(tmp_path, capsys, monkeypatch):
    def refusal(*flags):
        assert main(["serve", "--port", "0", "--sandbox", "off", "--results", str(tmp_path), *map(str, flags)]) == 2
        return capsys.readouterr().err

    monkeypatch.delenv("HARNESS_TOKEN", raising=False)
    assert "HARNESS_TOKEN" in refusal("--host", "0.0.0.0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another --port" in refusal("--port", taken.getsockname()[1])
    other = Ledger(tmp_path / "tasks.sqlite3", 1)
    assert "Another server" in refusal()
    other.close()
    (tmp_path / "tasks.sqlite3").write_text("no database" * 100)
    assert "Move it away" in refusal()
