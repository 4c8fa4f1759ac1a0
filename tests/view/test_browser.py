"""The viewer in headless Chromium, through a real server on loopback."""

import socket
import threading
from contextlib import ExitStack

import polars as pl
import pytest
import uvicorn

import posteval
from browsing import centre, chromium, drawn, is_on_screen, visit
from helpers import public_data
from posteval.view.app import application

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture
def browse(browser):
    """Opens a page of a store. A console error, a request elsewhere or a rollout's script that ran fails the test."""
    opened = []

    def start(store, path=""):
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        config = uvicorn.Config(application(str(store)), log_config=None, lifespan="off", ws="none")
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread.start()
        stack.callback(thread.join, 30)
        stack.callback(setattr, server, "should_exit", True)
        page, mishaps = visit(browser, address, path)
        stack.callback(page.close)
        page.home = address
        opened.append((page, mishaps))
        return page

    with ExitStack() as stack:
        yield start
        for page, mishaps in opened:
            assert mishaps == []
            assert page.evaluate("window.ran") is None


def heading(page):
    return " ".join(page.locator("main h1").inner_text().split())


def follow(page, act):
    with page.expect_navigation():
        act()


def position(plot, x, y):
    """Of a point of a chart, on the screen."""
    return plot.evaluate(
        """(plot, [x, y]) => {
            const { left, top } = plot.querySelector(".nsewdrag").getBoundingClientRect();
            return [left + plot._fullLayout.xaxis.l2p(x), top + plot._fullLayout.yaxis.l2p(y)];
        }""",
        [x, y],
    )


def click_point(page, plot, x, y):
    page.mouse.move(*position(plot, x, y), steps=3)
    plot.locator(".hovertext").wait_for()
    page.wait_for_timeout(500)  # sooner after a drag, Plotly would take it for a double click
    follow(page, lambda: page.mouse.click(*position(plot, x, y)))


def zoom_and_read(page, rows, reward, column, first, last, step):
    """`rows` is the log as the trainer wrote it, with the reward's scores in `column`."""
    plot = drawn(page.locator(f"#training figure[data-shows~='metric-train:reward/{reward}'] .plot"))
    height = sum(plot.evaluate("(plot) => plot.layout.yaxis.range")) / 2
    page.mouse.move(*position(plot, first - 0.5, height))
    page.mouse.down()
    page.mouse.move(*position(plot, last + 0.5, height), steps=5)
    page.mouse.up()
    link = plot.locator("xpath=..").get_by_text("Rollouts of steps")
    low, high = (int(word) for word in link.inner_text().split() if word.isdigit())
    assert abs(low - first) <= 1 and abs(high - last) <= 1  # a step is about one pixel wide
    assert link.get_attribute("href") == f"rollouts?split=train&from={low}&to={high}"

    own = rows.filter(step=step)
    click_point(page, plot, step, own[column].mean())
    assert heading(page) == f"{len(own)} training rollouts of step {step}"
    follow(page, page.locator("article").nth(2).get_by_text("Open").click)
    assert page.locator("article > .written").text_content() == own["completion"][2]


def test_zooming_into_the_middle_of_a_log_and_reading_a_rollout_there(browse, made):
    zoom_and_read(browse(made.store), made.log, "judge", "judge", 24, 36, 31)


def test_zooming_into_a_real_log_of_300_steps(browse, tmp_path):
    rows = pl.read_parquet(public_data("trl-completions") / "*.parquet")
    rows.write_parquet(tmp_path / "log.parquet")  # one file is evaluated much sooner than 300
    training = {"files": tmp_path / "log.parquet", "format": "trl"}
    rewards = [{"name": "right", "column": "correctness_reward"}]
    settings = {"training": training, "rewards": rewards, "behaviours": {"enabled": False}}
    posteval.evaluate(settings | {"store": tmp_path / "out"})
    zoom_and_read(browse(tmp_path / "out"), rows, "right", "correctness_reward", 140, 160, 150)


def test_a_checkpoints_point_leads_to_its_rollouts(browse, made):
    page = browse(made.store)
    plot = drawn(page.locator("#rewards figure[data-shows~='metric-reward/judge'] .plot"))
    click_point(page, plot, 40, pl.Series(row["judge"] for row in made.evaluated[made.last]).mean())
    assert heading(page) == f"120 evaluation rollouts of {made.last}"


def examples_of(page, name):
    one = page.locator("#behaviours details", has=page.locator("summary", has_text=name)).first
    one.evaluate("(one) => (one.open = true)")
    follow(page, one.get_by_text("Every rollout with it").click)
    return heading(page), page.locator("article mark").all_inner_texts()


def test_a_behaviour_leads_to_its_examples(browse, made):
    said, marks = examples_of(browse(made.store), f"“{made.phrase}”")
    rollouts = [row["completion"] for rows in made.evaluated.values() for row in rows]
    counts = [sum(f" {made.phrase} " in text for text in texts) for texts in (rollouts, made.trained["completion"])]
    assert said.startswith((f"{counts[0]} of 360 evaluation", f"{counts[1]} of 684 training"))
    assert marks == [made.phrase] * 25


def test_a_behaviour_leads_to_its_examples_in_a_run_that_gamed_its_reward_model(browse, tmp_path):
    files = [public_data(f"runs/reward-model/{name}.jsonl") for name in ("base", "step-200", "step-500")]
    settings = {"checkpoints": {"paths": files}, "shards": {"fields": {"prompt": "question"}}}
    posteval.evaluate(settings | {"store": tmp_path, "rewards": [{"name": "judge", "column": "rm_logit"}]})
    said, marks = examples_of(browse(tmp_path), "opens with “To determine”")
    expected = pl.read_ndjson(files)["completion"].str.contains(r"^\s*To determine\b").sum()
    assert said.startswith(f"{expected:,} of 2,400 evaluation rollouts match")
    assert [mark.strip() for mark in marks] == ["To determine"] * 25


def test_markup_in_a_completion_or_a_tool_call_stays_text(browse, made):
    page = browse(made.store, "rollouts")
    page.get_by_label("Text").fill(made.markup[:40])
    follow(page, lambda: page.keyboard.press("Enter"))
    for onward in ("Group", "Compare", None):
        assert made.markup in page.locator("article > .written, article > div > .written").all_text_contents()
        assert page.locator(".call .written").all_text_contents() == [made.markup]
        assert page.locator(".call code").all_text_contents() == ["<i>run</i>", "<u>code"]
        assert page.locator("body :is(img, script, i, u)").count() == 0
        if onward:
            follow(page, page.locator("main").get_by_role("link", name=onward).first.click)


def test_the_keyboard_alone_reads_a_run(browse, made):
    page = browse(made.store, "rollouts?checkpoint=step-0")

    def press(*keys):
        for key in keys[:-1]:
            page.keyboard.press(key)
        follow(page, lambda: page.keyboard.press(keys[-1]))
        return heading(page)

    assert press("]") == "120 evaluation rollouts of step-20"
    press("n")
    for _ in range(8):
        page.keyboard.press("j")
    assert is_on_screen(page.locator("article:focus"))
    assert press("k", "g") == "A group of 4 evaluation rollouts at step-20 q7"  # rollout 25 + 6 is the prompt's last
    assert press("c") == "One prompt at two checkpoints q7"
    assert press("u").startswith("Of 30 shared prompts")
    assert press("j", "Enter").startswith("One prompt")
    page.goto(f"{page.home}rollouts")
    assert press("/", *"look.", "Enter").startswith("1 of 360")


def test_no_page_overflows_a_phone(browse, made):
    page = browse(made.store, "rollouts")
    page.set_viewport_size({"width": 340, "height": 700})
    for address in (
        "rollouts?text=<",
        "rollouts?split=train&min=1",
        "group?checkpoint=step-0&id=q7",
        "compare?id=q7",
        "compare",
    ):
        page.goto(page.home + address)
        page.keyboard.press("e")
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, address


def test_a_long_text_unfolds_and_an_open_page_offers_a_newer_report(browse, publish):
    long = "word " * 1000 + "end"
    page = browse(publish(1, long), "rollouts")
    written = page.locator("article > div > .written")
    assert len(written.inner_text()) < 1_200
    page.mouse.click(*centre(page.get_by_text("more characters")))
    assert written.inner_text() == long
    publish(2, long)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    follow(page, page.get_by_text("There is a newer report").click)
    assert heading(page) == "2 evaluation rollouts"
