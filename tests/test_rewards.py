"""The rewards for verl and TRL, and the examples of docs/training.md."""

import multiprocessing
import pickle
import re
import runpy
import shlex
import sys
from concurrent.futures import Future
from importlib import import_module
from types import SimpleNamespace

import pytest

from harness import HarnessError, Settings, UsageError, Verdict, rewards
from harness.cli import explain, run, serve
from harness.job import Source
from harness.rewards import compute_score, kernel_reward, make_reward

from made_records import record
from servers import PROBLEM, Server, sample
from texts import ROOT, problem, solution

CASES = ROOT / "tests" / "cases"
CODE = solution("return x")


class Judge:
    """Stands in for the evaluator, and gives each solution `outcome`."""

    settings, outcome = Settings(), record()

    def __init__(self):
        self.calls = []

    def submit(self, problem, text, settings, reuse):
        self.calls.append(SimpleNamespace(problem=problem, text=text, settings=settings))
        future = Future()
        (future.set_exception if isinstance(self.outcome, Exception) else future.set_result)(self.outcome)
        return future

    def reward(self, outcome):
        self.outcome = outcome
        return kernel_reward(completions=[CODE], problem=[PROBLEM])[0]


@pytest.fixture
def judge(monkeypatch):
    made = Judge()
    monkeypatch.setattr(rewards, "shared_evaluator", lambda *_: made)
    return made


def test_the_reward_is_bounded_rises_with_speed_and_pays_nothing_for_noise(judge):
    rising = [judge.reward(record(train=value, margin=0)) for value in (1e-6, 0.5, 1, 2, 4, 1e9)]
    assert rising == pytest.approx([0.25, 0.4, 0.5, 0.625, 0.75, 1], abs=1e-5) and rising[-1] < 1
    assert {judge.reward(record(train=value, margin=0.2)) for value in (0.9, 1.0, 1.2)} == {0.5}
    assert judge.reward(record(train=4, margin=0.5)) == pytest.approx(0.625)
    assert judge.reward(record(train=1, verdict=Verdict.FRAGILE)) == 0.25
    by_clock = [
        judge.reward(record(train=1, gpu=2, margin=0, settings=one)) for one in (Settings(), Settings(rank="gpu"))
    ]
    assert by_clock == pytest.approx([0.5, 0.625])


@pytest.mark.parametrize("verdict", [verdict for verdict in Verdict if not verdict.accepted])
def test_a_miss_gets_0_and_only_a_fault_of_the_machine_or_the_problem_gets_none(judge, verdict):
    assert judge.reward(record(verdict=verdict)) == (0 if verdict.scored else None)
    assert repr(compute_score("source", CODE, PROBLEM, None)) == "0.0"


@pytest.mark.parametrize("constant", ["x * 0", "x * 0 + 3", "x * 0 + torch.arange(40, device=x.device)"])
def test_speed_earns_nothing_where_the_answer_does_not_depend_on_the_inputs(judge, evaluator, constant):
    """The audit is a real one, so that its findings and the rule cannot drift apart."""
    (audited,) = evaluator.audit([Source("p", problem(f"return {constant}"))])
    assert [judge.reward(record(train=speed, audit=audited.audit)) for speed in (0.1, 50)] == [0.25, 0.25]


def test_a_missing_package_is_a_miss_and_a_lost_server_is_not(judge, caplog):
    needs = {"verdict": Verdict.NEEDS_GPU, "versions": {"back_ends": "triton"}}
    assert judge.reward(record(source="import tilelang", **needs)) == 0
    assert judge.reward(record(source="from cuda import tile", **needs | {"versions": {"back_ends": "cuda"}})) == 0
    assert judge.reward(record(source="code = '#include <cute/tensor.hpp>'", **needs)) == 0
    assert judge.reward(record(source="import triton", **needs)) is None
    assert judge.reward(HarnessError("Lost the server")) is None and "Lost the server" in caplog.text


def test_equal_programs_in_different_replies_are_one_text(judge):
    fenced = f"```python\n{CODE}```"
    conversation = [
        {"role": "assistant", "content": fenced.replace("return x", "return 0")},
        {"role": "tool", "content": "ModelNew is incorrect"},
        {"role": "assistant", "content": [{"type": "text", "text": fenced}], "reasoning_content": "ModelNew"},
        {"role": "assistant", "content": None},
    ]
    replies = [CODE, f"<think>a\nb\n</think>\nHere:\n{fenced}\nDone.<|im_end|>", conversation]
    empty = ["", f"<think>{fenced}", [{"role": "assistant", "content": ""}], []]
    got = kernel_reward(prompts=[], completions=replies + empty, problem=["a title"] * 7, code=[PROBLEM] * 7, other=1)
    assert all(got[:3]) and got[3:] == [0] * 4
    assert {(call.problem, call.text) for call in judge.calls} == {(PROBLEM, CODE.strip())}


def test_options_are_settings_and_the_defaults_are_strict(judge):
    compute_score("source", CODE, PROBLEM, {}, reward_router_address=None, reward_model_tokenizer=None)
    reward = pickle.loads(pickle.dumps(make_reward(require_kernel=False, timeout_s=9, sizes=[3, 4])))
    reward(completions=[CODE], code=[PROBLEM], options="a column")
    assert reward.__name__ == "kernel_reward"
    assert [call.settings for call in judge.calls] == [
        Settings(sandbox="strict", require_kernel=True),
        Settings(sandbox="strict", timeout_s=9, sizes=(3, 4)),
    ]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: make_reward(timeout=3), "no option `timeout`.*timeout_s"),
        (lambda: make_reward(mode="all"), "Choose one of"),
        (lambda: make_reward(require_kernel="false"), "require_kernel"),
        (lambda: make_reward(check_only=True), "check_only"),
        (lambda: kernel_reward(completions=[CODE], prompts=["p"]), "`problem` or `code`.*prompts"),
        (lambda: kernel_reward(completions=[[1, 2]], code=[PROBLEM]), "reply's text"),
        (lambda: compute_score("source", CODE, {"code": PROBLEM}), "ground_truth"),
    ],
)
def test_a_wrong_call_names_its_fix(judge, call, words):
    with pytest.raises(UsageError, match=words):
        call()


def _score(arguments):
    return compute_score("source", arguments[0], PROBLEM, None, server=arguments[1])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_processes_share_one_evaluation_through_a_server(tmp_path):
    with Server(tmp_path) as server:
        as_a_file = runpy.run_path(rewards.__file__)["compute_score"]
        first = as_a_file("source", sample("shared"), PROBLEM, server=server.url)
        with multiprocessing.get_context("fork").Pool(8) as pool:
            assert pool.map(_score, [(sample("shared"), server.url)] * 16) == [first] * 16
        assert _score((sample("shared"), server.url)) == first > 0.6 and server.events("shared") == ["started"]


def test_real_replies_get_their_rewards(real_server):
    replies = {path.stem: path.read_text() for path in (CASES / "replies").iterdir()}
    replies["missing_package"] = solution("return x", "import helion")
    problems = [(CASES / "conduct" / "problems" / "softsign.py").read_text()] * len(replies)
    reward = make_reward(server=real_server.url, require_kernel=False)
    got = dict(zip(replies, reward(completions=list(replies.values()), problem=problems), strict=True))
    assert (got.pop("cut_short_in_reasoning"), got.pop("missing_package")) == (0, 0) and min(got.values()) > 0.25
    assert reward(completions=[CODE], problem=["no problem"]) == [None]


def blocks(language):
    page = (ROOT / "docs" / "training.md").read_text()
    return [text for _, kind, text in re.findall(r"^(```+)(\w+)\n(.*?)^\1$", page, re.M | re.S) if kind == language]


def test_the_examples_of_the_docs(real_server, monkeypatch):
    """TRL and verl are no dependencies, so stand-ins call the reward as they do."""
    names, trained = {}, []

    def trainer(reward_funcs, train_dataset, **_):
        columns = {"problem": [row["problem"] for row in train_dataset], "prompts": ["p"], "trainer_state": None}
        return SimpleNamespace(train=lambda: trained.extend(reward_funcs(completions=[names["reply"]], **columns)))

    monkeypatch.setitem(sys.modules, "trl", SimpleNamespace(GRPOTrainer=trainer, GRPOConfig=dict))
    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(Dataset=SimpleNamespace(from_list=list)))
    monkeypatch.setenv("HARNESS_SERVER", real_server.url)
    monkeypatch.setenv("no_proxy", "*")
    for text in blocks("python"):
        exec(text, names)
    assert trained == [0] and "next_prompt" in names

    (overrides,) = blocks("text")
    given = {key.rpartition(".")[2]: value for key, value in (line.split("=") for line in overrides.splitlines())}
    function = getattr(import_module(given.pop("path").removeprefix("pkg://")), given.pop("name"))
    options = {name: real_server.url if name == "server" else int(value) for name, value in given.items()}
    assert function("kernels", names["reply"], names["problem"], {}, **options) == 0

    commands = [shlex.split(line, comments=True) for text in blocks("sh") for line in text.splitlines()]
    for words in (words[2:] for words in commands if words[1] == "run_eval.py"):
        command = {"serve": serve, "explain": explain}.get(words[0], run)
        assert command._parser().parse_args(words[command is not run :])
