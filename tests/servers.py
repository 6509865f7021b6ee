"""Servers for tests. Run as a program, this is `serve` with a back end that obeys words in the solution's text."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from harness.cli.main import main
from harness.record import Verdict
from harness.schedule.card_health import CardState
from harness.schedule.provenance import stamp
from harness.system.cards import Card

from made_records import record
from texts import command, problem, solution, wait_for

PROBLEM = problem("return x.relu()")


class Server:
    """A running `serve`, on a free port of loopback."""

    def __init__(self, folder, *flags, fake=True, **variables):
        self.folder, self.results, self.port = folder, folder / "served", 0
        self._program = [sys.executable, __file__] if fake else command()
        self._variables = {"FAKE_FOLDER": str(folder), "PYTHONPATH": str(Path(__file__).parents[1])} | variables
        self.start(*flags)

    def start(self, *flags):
        """On the same port as before."""
        self.process = subprocess.Popen(
            [*self._program, "serve", "--port", str(self.port), "--results", str(self.results), *map(str, flags)],
            env=os.environ | self._variables,
            stdout=subprocess.PIPE,
            stderr=(errors := (self.folder / "stderr").open("a")),
            text=True,
        )
        errors.close()
        line = self.process.stdout.readline()
        assert line, self.errors
        self.url = line.split()[1]
        self.port = int(self.url.rpartition(":")[2])

    def stop(self, how=signal.SIGKILL):
        self.process.send_signal(how)
        self.process.communicate(timeout=120)
        return self.process.returncode

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.returncode is None:
            self.stop()
        assert "Traceback" not in self.errors

    @property
    def errors(self):
        return (self.folder / "stderr").read_text()

    def call(self, path, body=None, method=None, headers=None):
        """The status and the JSON of the reply's last line."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"} | (headers or {}), method=method
        )
        try:
            reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600)
        except urllib.error.HTTPError as error:
            reply = error
        with reply:
            return reply.status, json.loads((reply.read().splitlines() or [b"null"])[-1])

    def evaluate(self, task_id, code, **fields):
        return self.call("/evaluate", task(task_id, code, **fields))

    def post(self, task_id, code, **fields):
        """Without waiting for the result."""
        return self.call("/evaluate", task(task_id, code, **fields), headers={"Prefer": "respond-async"})

    def result(self, task_id):
        wait_for(lambda: self.call(f"/results/{task_id}")[0] == 200)
        return self.call(f"/results/{task_id}")[1]

    def events(self, name):
        """What the fake back end has done with the solutions called `name`."""
        return (self.folder / f"{name}.events").read_text().split() if (self.folder / f"{name}.events").exists() else []

    def release(self, name):
        (self.folder / f"{name}.go").touch()


def task(task_id, code, **fields):
    return {"task_id": task_id, "reference_code": PROBLEM, "kernel_code": code} | fields


def sample(name, verdict="correct", *, holds=False):
    """A solution for the fake back end. One that holds stays open until it is released."""
    return f"# {name} {verdict} {'holds' if holds else 'ends'}\n{solution('return x')}"


class _Fake:
    card, versions = Card("cuda", "Card A", "9.0"), {"torch": "0"}

    def __init__(self, _device):
        self._folder = Path(os.environ["FAKE_FOLDER"])

    def warm_up(self, settings):
        pass

    def submit(self, task):
        threading.Thread(target=self._judge, args=(task,), daemon=True).start()

    def card_states(self):
        return [CardState("cuda:0", self.card.name, 0, (self._folder / "card.failed").exists())]

    def close(self):
        pass

    def _judge(self, task):
        _, name, verdict, holds = task.job.solution.text.split()[:4]
        self._note(name, " ".join(["started", *task.job.solution.files]))
        task.stage("checking")
        while holds == "holds" and not (self._folder / f"{name}.go").exists():
            if task.future.done():
                return self._note(name, "cancelled")
            time.sleep(0.01)
        is_accepted = Verdict(verdict).accepted
        made = record(train=2.0 if is_accepted else None, verdict=Verdict(verdict), reason=f"it is {name}")
        if not task.settings.compile_baseline:
            made = replace(made, speedups_vs_compile={})
        task.settle(stamp(made, task, self.card, self.versions, 0.5))

    def _note(self, name, event):
        with suppress(OSError), (self._folder / f"{name}.events").open("a") as file:
            print(event, file=file)


if __name__ == "__main__":
    from harness.schedule import evaluator

    evaluator.Local, evaluator.confinement.missing = _Fake, lambda: ""
    sys.exit(main())
