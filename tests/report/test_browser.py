"""The report in headless Chromium, opened from its file."""

import re

import numpy as np
import pytest

from browsing import PATIENCE_MS, centre, chromium, drawn, is_on_screen, tooltip, visit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def browser():
    yield from chromium()


@pytest.fixture(scope="module")
def opened(browser, everything):
    return visit(browser, everything.path.as_uri())


@pytest.fixture
def page(opened):
    """Every test also holds the page to having no console error, making no request and running no user's script."""
    page, mishaps = opened
    yield page
    assert mishaps == []
    assert page.evaluate("window.ran") is None


def test_the_first_screen_has_the_verdict_its_cause_and_what_to_keep(page, everything):
    page.evaluate("scrollTo(0, 0)")
    assert page.locator("h1").text_content().split() == (
        f"fail · work failed A check failed: reward/{everything.reward} got worse since {everything.last}".split()
    )
    assert page.locator("#keep .name").inner_text().split()[0] == everything.summary["recommended"]["name"]
    for part in ("h1", ".finding", "#keep", ".verdict .badge.failed"):
        assert is_on_screen(page.locator(part).first), part


def test_every_leading_chart_draws_with_labelled_axes(page):
    plots = page.locator("section figure .plot").all()
    assert len(plots) > 10
    for plot in map(drawn, plots):
        assert plot.locator(".xtitle").text_content() == "step"
        assert plot.locator(".ytitle").text_content()


def test_a_finding_leads_to_its_chart_whose_tooltip_has_the_numbers(page, everything):
    page.locator(".finding", has_text="fell from").first.get_by_text("Chart").click()
    figure = page.locator(".sought")
    assert figure.locator("h3 code").inner_text() == f"reward/{everything.reward}"
    assert is_on_screen(figure)
    plot = drawn(figure.locator(".plot"))
    said = tooltip(page, plot, *centre(plot.locator(".point").last))
    assert said.startswith(f"{everything.last}0.250 [")  # 8 of 24 prompts, each right 3 times in 4
    assert "−0.500 [" in said
    assert "✕" in plot.locator(".annotation-text").all_text_contents()


def test_a_link_to_a_folded_metric_unfolds_it(page, everything):
    page.evaluate("location.hash = 'metric-text/reasoning_length'")
    row = page.locator("details.sought")
    assert row.locator("summary code").inner_text() == "text/reasoning_length"
    assert drawn(row.locator(".plot")).is_visible()


def test_a_regression_leads_to_its_prompts_side_by_side(page, everything):
    page.locator(".finding", has_text="fell from").first.get_by_text("Prompts").click()
    first = page.locator(".prompt[open]")
    first.locator(".sides").wait_for()
    assert is_on_screen(first.locator("summary"))
    assert "0.750 → 0.000" in first.locator("summary").inner_text()
    before, after = first.locator(".sides > div").all()
    assert before.locator("h4").inner_text().startswith("step-0")
    assert after.locator("h4").inner_text().startswith(everything.last)
    assert "<answer>0</answer>" in before.inner_text()
    assert "<answer>99</answer>" in after.inner_text()


def test_the_search_finds_prompts_and_completions_whose_markup_stays_text(page, everything):
    search, ids = page.get_by_label("Search"), page.locator(".prompt-row code")
    search.fill("IS 12 (in")
    assert ids.all_inner_texts() == ["q12"]
    search.fill("nowhere")
    assert ids.count() == 0
    search.fill("<img src")
    assert ids.all_inner_texts() == ["q5"]
    assert page.locator(".rollout mark").inner_text() == "<img src"
    assert everything.completion in page.locator(".rollout pre").all_inner_texts()
    search.fill("")
    page.locator("#prompt-more").click()
    assert ids.count() == 24


def test_names_stay_text_in_the_page_and_its_charts(page, everything):
    by_level = drawn(page.locator("figure", has_text="by level").locator(".plot"))
    assert sorted(by_level.locator(".legendtext").all_text_contents()) == [everything.level, "easy"]
    drift = drawn(page.locator("#drift .plot").first)
    # Shortened, but with its layer's number.
    assert "<b>h</b>.layer…29…elf_attn.o_proj" in drift.locator(".ytick").all_text_contents()
    assert page.locator("img, u, s, i, em, sup, marquee, blink, svg a").count() == 0
    assert page.locator("h1").count() == 1


def test_nothing_overflows_a_narrow_screen(page):
    page.set_viewport_size({"width": 380, "height": 800})
    page.evaluate("document.querySelectorAll('.fold, .lesser').forEach((fold) => (fold.open = true))")
    page.locator("#data").scroll_into_view_if_needed()
    for _ in range(PATIENCE_MS // 200):  # the charts shrink in their own time
        if (width := page.evaluate("document.documentElement.scrollWidth")) <= 380:
            break
        page.wait_for_timeout(200)
    page.set_viewport_size({"width": 1280, "height": 800})
    assert width <= 380


def test_one_prompt_a_checkpoint_is_drawn_as_dots_under_a_moving_mean(browser, report):
    scores = np.random.default_rng(0).random(10).round(2)
    page, mishaps = visit(
        browser, report({i: {"sample_id": [i], "score": [s]} for i, s in enumerate(scores)}).path.as_uri()
    )
    dots, curve = drawn(page.locator("#rewards .plot").first).evaluate("(plot) => plot.data")
    assert (dots["mode"], dots["y"]) == ("markers", scores.tolist())
    assert curve["y"][1:-1] == pytest.approx(np.convolve(scores, np.ones(3) / 3, "valid"))
    assert mishaps == []


def test_the_keyboard_follows_a_link(page):
    for name, inside in (("Chart", ".sought"), ("Prompts", "#prompts")):
        page.locator(".finding", has_text="fell from").first.get_by_text(name).focus()
        page.keyboard.press("Enter")
        assert page.evaluate("(inside) => document.activeElement.matches(inside)", inside)
    page.keyboard.press("Tab")
    assert page.evaluate("document.activeElement.id") == "prompt-view"


def luminance(colour):
    """As WCAG defines it, from "rgb(r, g, b)" or "#rrggbb"."""
    parts = bytes.fromhex(colour[1:]) if colour.startswith("#") else re.findall(r"\d+", colour)[:3]
    levels = np.array([int(part) for part in parts]) / 255
    return np.where(levels <= 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4) @ [0.2126, 0.7152, 0.0722]


def contrast(one, other):
    dark, light = sorted(map(luminance, (one, other)))
    return (light + 0.05) / (dark + 0.05)


@pytest.mark.parametrize("scheme", ["dark", "light"])
def test_the_tensors_that_moved_most_stand_out_most_in_either_scheme(page, scheme):
    plot = drawn(page.locator("#drift .plot").first)
    page.emulate_media(color_scheme=scheme)
    card = plot.evaluate("(plot) => getComputedStyle(plot.closest('figure')).backgroundColor")
    assert (luminance(card) < 0.5) == (scheme == "dark")
    for _ in range(PATIENCE_MS // 200):  # it is drawn again in its own time
        shades = plot.evaluate("(plot) => plot.data[0].colorscale")
        still, moving, moved = (contrast(card, shade) for _, shade in shades)
        if still < moved:
            break
        page.wait_for_timeout(200)
    assert still < moving < moved
    assert moved > 7
    assert contrast(card, plot.locator(".ytick text").first.evaluate("(text) => text.style.fill")) > 4.5


def test_a_search_finds_a_prompt_whose_completions_are_left_out_and_says_what_it_could_not_search(browser, report):
    rows = {"prompt": [f"Question {i}?" for i in range(100)], "completion": [f"Answer {i}." for i in range(100)]}
    found = report({0: rows | {"score": np.ones(100)}, 1: rows | {"score": np.arange(100) / 100}})
    page, mishaps = visit(browser, found.path.as_uri())
    page.get_by_label("Search").fill("question 97?")
    assert page.locator(".prompt-row code").all_inner_texts() == ["97"]
    assert "1.000 → 0.970" in page.locator(".prompt-row").inner_text()
    page.get_by_label("Search").fill("Answer 97.")
    said = page.locator("#prompts").inner_text()
    assert "A match may be in what the page leaves out, and can't search: the completions of 40 prompts." in said
    assert "run posteval view" in said
    assert mishaps == []


def test_long_names_and_wide_intervals_stay_within_a_phones_width(browser, report):
    name, rng = "a_reward_with_a_name_that_goes_on_and_on_and_on", np.random.default_rng(0)
    steps = {
        f"of-a-run-with-a-long-name-{step}": {name: rng.normal(-step, 1, 30) * 1e-7, "large": rng.normal(0, 1e9, 30)}
        for step in (1, 2)
    }
    page, mishaps = visit(browser, report(steps, rewards=(name, "large")).path.as_uri())
    page.set_viewport_size({"width": 320, "height": 700})
    page.reload()
    page.evaluate("document.querySelectorAll('details:not(.metric)').forEach((fold) => (fold.open = true))")
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    assert mishaps == []
