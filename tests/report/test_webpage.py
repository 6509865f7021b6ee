"""The HTML leaderboard, driven in headless Chromium."""

import json
import re
import shutil

import pytest

from harness import Settings
from harness.cli.main import main
from harness.record import Failure, Speedup, Verdict
from harness.record.reasons import reason
from harness.report.page import assembly
from harness.report.wording import one_line, printable
from harness.results.store import Store

from made_records import HOSTILE, publish, record, sample

pytestmark = pytest.mark.slow
FLAGS = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS.split())


@pytest.fixture
def visit(browser, tmp_path):
    """Opens the leaderboard of some records. The page must raise nothing, alert nothing and fetch nothing."""
    page, events, address = browser.new_page(), [], (tmp_path / "leaderboard.html").as_uri()
    for kind in ("pageerror", "console", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda request: request.url == address or events.append(request))

    def open_page(records):
        publish(tmp_path, records)
        page.goto(address)
        return page

    yield open_page
    page.close()
    assert events == []


def names(page):
    return page.locator(".entry button").all_text_contents()


def test_sorting_and_filtering(visit):
    broken = record("broken", None, verdict=Verdict.INCORRECT, reason="The last column is off")
    page = visit([broken, record("steady", 3, 3), record("uneven", 10, 0.5), record("other", 1, problem="q")])
    assert names(page) == ["steady", "uneven", "broken", "other"]
    page.click("[data-sort=train]")
    assert names(page) == ["uneven", "steady", "other", "broken"]
    page.click("[data-sort=train]")
    assert names(page) == ["other", "steady", "uneven", "broken"]
    page.select_option("#problem", "p")
    page.select_option("#verdict", "correct")
    assert names(page) == ["steady", "uneven"]
    page.select_option("#verdict", "")
    page.fill("#search", "COLUMN last")
    assert names(page) == ["broken"]


def test_cards_and_versions_stay_apart(visit):
    slow = record("portable", device="cpu", card="CPU (x)", problem="q")
    page = visit([slow, record("old", 9), record("new", 2, problem_hash="v2", audit=("Zeros pass.",))])
    assert "fails its audit" in page.inner_text(".group >> nth=0")
    assert "older version" in page.inner_text(".group >> nth=1")
    page.click("[data-sort=score]")
    assert names(page) == ["new", "old"] and page.is_hidden("#cpu")
    page.click("#venues >> text=CPU")
    assert names(page) == ["portable"] and page.is_visible("#cpu")


def test_the_curve_reads_fast_p(visit):
    results = [record(train=3), record(train=1, problem="q"), record(problem="r", verdict=Verdict.CRASHED)]
    page = visit([*results, record("slow", 0.5), record(problem="s", verdict=Verdict.NEEDS_GPU)])
    assert page.inner_text("#reading") == "25% of problems are solved at over 1.00× eager"  # noqa: RUF001


def test_best_of_each_is_one_figure(visit):
    records = [record("safe", 2), record("risky", 32, verdict=Verdict.FRAGILE), record("other", 2, problem="q")]
    page = visit([*records, record("zeros", 900, problem="constant", audit=("zeros would pass",))])
    assert page.inner_text("#not-scored").endswith("does not depend on the inputs: constant.")
    page.click("text=By model")
    titles = page.locator("#scores thead th").all_text_contents()
    in_the_table = page.locator(".model > *").nth(titles.index("geometric mean")).inner_text().split()[0]
    assert page.inner_text("#totals dd >> nth=3") == in_the_table == "8.00×"  # noqa: RUF001


def test_hostile_text_stays_text_and_fits_a_phone(visit):
    text = f"{HOSTILE}<!--<script>{'w' * 120}"
    page = visit([record(text, problem=text, card=text, reason=text, source=text, log=text, verdict=Verdict.FRAGILE)])
    page.set_viewport_size({"width": 360, "height": 700})
    assert names(page) == [one_line(text)]
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.click(".entry button")
    assert page.text_content("pre.source") == page.text_content("pre.log") == printable(text)
    assert page.locator("img").count() == 0
    page.keyboard.press("Escape")
    assert page.is_hidden("#detail")


def test_a_link_or_a_reload_gives_the_same_view(visit):
    rows = [record(f"s{i} & #{i}", 1 + i / 100, own_kernel="used", source=f"text {i}") for i in range(230)]
    page = visit([*rows, record("other", problem="q"), record("newest", card="Card B")])
    page.click("#venues >> text=Card A")
    page.fill("#search", "& #")
    for menu, choice in {"#problem": "p", "#verdict": "correct", "#kernel": "used"}.items():
        page.select_option(menu, choice)
    for control in ("[data-sort=eval]", "[data-sort=eval]", "#next", ".entry button >> nth=3"):
        page.click(control)
    shown, link = page.inner_text("body"), page.url
    assert names(page)[0] == "s100 & #100" and page.text_content("pre.source") == "text 103"
    page.reload()
    assert page.inner_text("body") == shown and page.input_value("#search") == "& #"
    page.go_back()
    page.wait_for_selector("#detail", state="hidden")
    page.evaluate("link => location.assign(link)", link)  # pasted into an open page
    page.wait_for_selector("#detail")
    page.click("#detail >> text=Close")
    page.reload()
    assert page.is_hidden("#detail") and names(page)[0] == "s100 & #100"


def test_a_link_to_what_is_gone_still_opens(visit):
    page = visit([record("a")])
    page.goto(f"{page.url}#on=gone&sort=board&page=99&open=gone&of=p&view=%&rankBy=x")
    page.reload()
    assert names(page) == ["a"] and page.is_hidden("#detail")
    assert "no row for p / gone" in page.inner_text("#gone") and "no tab “gone”" in page.inner_text("#gone")
    page.goto(f"{page.url}&problem=gone")
    page.reload()
    assert names(page) == [] and page.input_value("#problem") == "gone"
    page.select_option("#problem", "")
    assert page.is_hidden("#gone") and "=gone" not in page.url


def test_search_and_the_filters_for_failures_and_missing_kernels(visit):
    page = visit(
        [
            record("layernorm", 3, own_kernel="used"),
            record("wrapper", 2, own_kernel="unused"),
            record("shaky", verdict=Verdict.FRAGILE),
            record("nearly_correct", verdict=Verdict.INCORRECT, reason="Not correct, and so incorrect."),
            record("raises", verdict=Verdict.RUNTIME_ERROR, reason="ValueError: invalid argument (a+b"),
            record("cuda", verdict=Verdict.NEEDS_GPU),
        ]
    )
    searches = {
        "correct": ["layernorm", "wrapper"],
        " Correct  norm": ["layernorm"],
        "corr": ["layernorm", "wrapper", "nearly_correct"],
        "incorrect": ["nearly_correct"],
        "invalid argument": ["raises"],
        "error (a+": ["raises"],
        "no kernel": ["wrapper"],
    }
    for query, expected in searches.items():
        page.fill("#search", query)
        assert names(page) == expected, query
    page.fill("#search", "")
    page.select_option("#verdict", label="All failures")
    assert names(page) == ["nearly_correct", "raises"]
    page.select_option("#verdict", "")
    page.select_option("#kernel", label="No kernel of its own")
    assert names(page) == ["wrapper"] and "No kernel of its own" in page.inner_text(".entry")


def test_two_comes_before_ten(visit):
    page = visit([record(f"v{n}", verdict=Verdict.INCORRECT, problem=f"{p}_op") for p in (10, 2) for n in (10, 2)])
    assert names(page) == ["v2", "v10"] * 2
    assert page.locator(".group").all_text_contents() == page.locator("#problem option").all_text_contents()[1:]
    assert page.locator(".group").all_text_contents() == ["2_op", "10_op"]
    page.click("[data-sort=solution]")
    assert names(page) == ["v2", "v2", "v10", "v10"]


def test_a_failed_row_shows_its_whole_reason_its_first_error_and_its_line(visit):
    why = f"bad.py:3: error: {'very ' * 300}long"
    log = (
        "a.cu(1): warning: no error: here\n" * 400
        + "a.cu(9): error: the first\n  x = y;\n"
        + "a.cu(20): error: more\n" * 900
    )
    others = (Failure("stress", "Another trial failed.", "eval"),)
    fields = {"reason": why, "log": log, "source": "one\ntwo\nthree\nfour\n", "failures": others}
    page = visit([record("bad", verdict=Verdict.COMPILE_ERROR, solution_path="s/bad.py", **fields)])
    page.click(".entry button")
    assert why in page.inner_text("#content") and "stress, eval mode: Another trial" in page.inner_text("#content")
    assert page.text_content("pre.error") == "a.cu(9): error: the first\n  x = y;"
    assert page.text_content("pre.log mark") == "a.cu(9): error: the first"
    assert page.text_content("pre.source mark") == "three" and page.text_content("pre.source") == fields["source"]


def test_one_row_at_100x_leaves_the_other_bars_and_the_curve_readable(visit):
    page = visit([record(train=value, problem=str(n)) for n, value in enumerate((0.7, 1.2, 2, 100))])
    widths = [bar.bounding_box()["width"] for bar in page.locator(".bar .fill").all()]
    assert all(longer - shorter > 10 for shorter, longer in zip([0, *widths], widths, strict=False))
    assert page.locator("#curve text").all_text_contents()[-1] == "8×"  # noqa: RUF001


@pytest.mark.parametrize("width", [320, 375, 720, 801, 961, 1201])
def test_a_narrow_window_shows_the_train_and_eval_speedups(visit, width):
    page = visit([sample("a_model", 1, 2, eval=3), sample("another", 1, verdict=Verdict.COMPILE_ERROR)])
    page.set_viewport_size({"width": width, "height": 700})
    page.reload()  # a resize redraws the rows a moment later
    for cell, text in ((".entry .train >> nth=0", "2.00"), (".entry .eval >> nth=0", "3.00")):
        box = page.locator(cell).bounding_box()
        assert page.inner_text(cell).startswith(text) and 0 < box["x"] < box["x"] + box["width"] <= width
    for view in ("solutions", "models"):
        page.click(f"[data-view={view}]")
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_figure_under_the_floor_is_explained(visit, tmp_path):
    page = visit([record("shortcut", 16), record("usual", 2)])
    assert "under the floor" in page.inner_text(".entry >> nth=0") and "skipping" in page.inner_text("#under-the-floor")
    assert "skipping work" in (tmp_path / "leaderboard.md").read_text()
    page.click(".entry button")
    assert "skipping work" in page.inner_text("#content")
    page.keyboard.press("Escape")
    page.fill("#search", "usual")
    assert page.is_hidden("#under-the-floor")


def test_the_view_by_model_has_the_figures_of_score(visit, tmp_path, capsys):
    records = [sample("weak", 1, 0.5), sample("weak", 2, verdict=Verdict.COMPILE_ERROR), sample("weak", 3, 4)]
    records += [sample("zealous", n, n, index=i, own_kernel="used") for n in (1, 2, 3) for i in (0, 1)]
    for one in records:
        Store(tmp_path).add(one)
    assert main(["score", str(tmp_path), "--json"]) == 0
    table = {row["run"]: row["figures"] for row in json.loads(capsys.readouterr().out)["table"]}
    page = visit(records)
    page.click("text=By model")
    page.reload()
    assert page.locator(".model button").all_text_contents() == ["zealous", "weak"]
    assert page.inner_text(".model .counts >> nth=1") == "0 unjudged, 0 fragile"
    for number, card in enumerate((table["zealous"], table["weak"])):
        expected = [card["compiled"], card["correct"], *card["fast_p"].values(), card["geometric_mean"]]
        expected += [*card["pass_at_k"].values(), card["own_kernel"]]
        cells = page.locator(".model").nth(number).locator("td").all_inner_texts()
        for cell, figure in zip(cells, expected, strict=True):
            shown = [float(part.replace(",", "")) for part in re.findall(r"[\d.,]+", cell)]
            is_dash = cell.endswith("\n\u2013") and figure["high"] > 1000 * figure["low"]
            assert shown == pytest.approx(list((figure or {}).values())[: 1 if is_dash else 3], abs=0.006, rel=0.006)
    page.click(".model >> text=weak")
    assert [name.partition("/")[0] for name in names(page)] == ["weak"] * 3


def test_each_clock_has_its_tab_with_the_time_and_the_other_speedup(visit):
    def pair(rank):
        settings = Settings(rank=rank)
        return [record("heavy", 0.5, gpu=8, settings=settings), record("lean", 1.6, gpu=2, settings=settings)]

    def cells(column):
        return [text.split("\n")[0] for text in page.locator(f"#board .{column}").all_inner_texts()]

    page = visit([*pair("gpu"), *pair("wall")])
    assert names(page) == ["lean", "heavy"] and page.locator(".bar .compile").count() == 2
    assert cells("time") == ["Time", "500 µs", "1.60 ms"] and cells("other") == ["GPU speedup", "2.00×", "8.00×"]  # noqa: RUF001
    page.click("#venues >> text=by GPU time")
    assert names(page) == ["heavy", "lean"] and cells("time") == ["GPU time", "100 µs", "400 µs"]
    assert cells("other") == ["Wall speedup", "0.500×", "1.60×"]  # noqa: RUF001


def test_a_table_on_one_eager_time_says_so(visit):
    page = visit([record("fast", 3100 / 20, eager_us=3100.0), record("slow", 5800 / 25, eager_us=5800.0)])
    assert [text.split()[0] for text in page.locator("td.score").all_inner_texts()] == ["155×", "124×"]  # noqa: RUF001
    assert names(page) == ["fast", "slow"] and "one eager time" in page.inner_text(".group")


def test_a_page_at_its_limit_leaves_out_the_sources_of_the_lowest_ranked(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "MOST_BYTES", 400_000)
    source = "<é>" * 2000  # seven times as long in the page
    failed = record("failed", verdict=Verdict.CRASHED, reason="failed.py:1: no", source=source, log="Error: the first")
    page = visit([failed, *(record(f"s{i}", 1 + i, problem=f"p{i % 2}", source=source) for i in range(30))])
    assert 370_000 < (tmp_path / "leaderboard.html").stat().st_size <= 400_000
    assert re.search(r"leaves out the sources and logs of the \d+ lowest-ranked rows\.", page.inner_text("#left-out"))
    for name, has_source in {"s29": True, "s28": True, "s1": False, "failed": False}.items():
        page.get_by_role("button", name=name, exact=True).click()
        assert (page.locator("pre.source").count(), "left out" in page.inner_text("#content")) == (
            has_source,
            not has_source,
        )
        page.keyboard.press("Escape")
    assert page.text_content("pre.error") == "Error: the first" and "<é>" in page.text_content("pre.failing")


def test_long_reasons_alone_cannot_break_the_limit(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "MOST_BYTES", 200_000)
    page = visit([record(f"s{i}", verdict=Verdict.INCORRECT, reason="off " * 500) for i in range(100)])
    assert (tmp_path / "leaderboard.html").stat().st_size <= 200_000 and "details" in page.inner_text("#left-out")
    page.click(".entry button >> nth=99")
    assert "off off" in page.inner_text("#content") and "details, source and log" in page.inner_text("#content")


def test_no_results(visit):
    assert "No results yet." in visit([]).inner_text("body")


TRITON_LOG = """triton.compiler.errors.CompilationError: at 4:15:
def helper(x):
    y = x + 1

    return y * missing
               ^
NameError('missing is not defined')

The above exception was the direct cause of the following exception:

Traceback (most recent call last):
"""


def test_a_triton_row_shows_its_error(visit):
    page = visit([record(verdict=Verdict.COMPILE_ERROR, log=TRITON_LOG)])
    page.click(".entry button")
    assert page.text_content("pre.error") == TRITON_LOG.partition("\n\nThe above")[0]


def test_a_model_shows_how_many_it_tried_and_whether_it_surely_leads(visit):
    runs = {"all": 30, "most": 28, "few": 11}
    page = visit([record(name, problem=f"p{number}") for name, count in runs.items() for number in range(count)])
    page.click("text=By model")
    assert page.locator(".model .tried").all_inner_texts()[:3] == [f"{count} of 30 tried" for count in runs.values()]
    assert page.locator(".model .place").all_inner_texts() == ["1= tie", "1= tie", "3"]


def test_every_step_back_changes_the_view(visit):
    page = visit([record(name) for name in "abcd"])
    for number in range(4):
        page.click(f".entry button >> nth={number}")
        page.keyboard.press("Escape")
    for control in ("#venues button", "[data-view=solutions]"):  # they are chosen already
        page.click(control)
    for name in "dcba":
        page.go_back()
        page.wait_for_selector(f"#title:text-is('p / {name}')")
        page.go_back()
        page.wait_for_selector("#detail", state="hidden")


def test_the_dialog_closes_only_on_a_whole_click_outside(visit):
    page = visit([record(verdict=Verdict.INCORRECT, reason="The last column is off")])
    page.dblclick(".entry button")
    assert page.is_visible("#detail")
    box = page.locator("#content p >> nth=1").bounding_box()
    page.mouse.move(box["x"] + 100, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(2, box["y"] + 8)
    page.mouse.up()
    assert page.is_visible("#detail") and page.evaluate("String(getSelection())")
    page.mouse.click(2, 2)
    assert page.is_hidden("#detail")


def test_the_focus_stays_after_enter(visit):
    page = visit([sample(name, number) for name in ("one", "two") for number in (1, 2)])
    for view, table, key in (("solutions", "board", "eval"), ("models", "scores", "correct")):
        page.click(f"[data-view={view}]")
        page.press(heading := f"#{table} [data-sort={key}]", "Enter")
        assert page.locator(f"{heading}:focus").count() == 1
    page.press(".model button >> nth=0", "Enter")
    assert page.input_value(":focus") == "one" and len(names(page)) == 2


def test_on_a_phone_a_reason_starts_with_its_cause(visit):
    message = "level_1_problem_1_sample_0_kernel.py:17: error: arange's range must be a power of 2"
    failures = (Failure("declared trial 1", message, "eval", shape="32x256x4096, 256x256"),)
    page = visit([sample("run", 1, verdict=Verdict.COMPILE_ERROR, failures=failures, reason=reason(failures, 1))])
    page.set_viewport_size({"width": 360, "height": 700})
    page.reload()
    text = page.text_content(".reason")
    assert text.startswith("arange's range must be a power of 2 ") and "kernel.py:17, declared trial 1 (eval" in text
    assert page.locator(".reason").bounding_box()["width"] > 250
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_interval_that_says_nothing_is_a_dash(visit, tmp_path):
    page = visit([record(speedups={"eval": Speedup(400, 1e-4, 2e9)}), record(train=0.01, problem="q")])
    assert page.inner_text("td.score small >> nth=0") == "\u2013"
    assert "400x (-)" in (tmp_path / "leaderboard.md").read_text()
    page.click("text=By model")
    titles = page.locator("#scores thead th").all_text_contents()
    assert page.locator(".model > *").nth(titles.index("geometric mean")).inner_text().split() == ["2.00×", "\u2013"]  # noqa: RUF001
