import re
from dataclasses import replace
from html import unescape

import numpy as np
import pyarrow.parquet as pq
import pytest

from helpers import build, public_data, summarise, write_jsonl
from posteval.core.engine.publishing import publish
from posteval.core.report.page import page, prompts
from posteval.core.results.declarations import Catalogue, FindingKind, share
from posteval.core.store import Artifact

BASE = np.random.default_rng(0).random(30)


def sections(found):
    return re.findall(r'<section id="(\w+)"', found.words)


def findings(found):
    return re.findall(r'<p class="finding">(.*?)</p>', found.words, re.DOTALL)


def text(found):
    return " ".join(unescape(re.sub(r"<[^>]+>", "", found.words)).split())


def test_only_configured_steps_have_a_section(report, everything):
    assert sections(report({0: {"score": BASE}, 1: {"score": BASE}})) == ["rewards", "prompts", "behaviours", "data"]
    configured = ["signal", "audit", "drift", "retention", "checks"]
    assert sections(everything) == ["rewards", "prompts", "behaviours", *configured, "data", "explanations"]


def test_every_link_has_a_target_and_every_metric_a_place(everything):
    ids = re.findall(r' id="([^"]+)"', everything.words)
    views = [f"prompts-{index}" for index in range(len(everything.data["views"]))]
    assert len(ids) == len(set(ids))
    assert set(re.findall(r'href="#([^"]*)"', everything.words)) <= {*ids, *views}
    entries = everything.summary["checkpoints"]
    metrics = {name for entry in entries for name, numbers in entry["metrics"].items() if numbers["value"] is not None}
    assert f"reward/total[level={everything.level}]" in metrics
    rows = re.findall(r'<summary class="metric-row">\s*<code[^>]*>(.*?)</code>', everything.words)
    assert sorted(map(unescape, rows)) == sorted(metrics) == sorted(everything.data["series"])


def test_every_finding_is_there_with_a_link(everything):
    assert all("<a href" in finding for finding in findings(everything))
    said = text(everything).replace("−", "-")
    for finding in everything.summary["findings"]:
        # Advice at the end of a message stands apart, as its story's next step.
        opening = " ".join(finding["message"].split(". ")[0].split())
        assert opening.replace("−", "-").replace("`", "") in said


def test_every_finding_links_to_the_explanation_of_its_kind(everything):
    codes = {finding["code"] for finding in everything.summary["findings"]}
    links = [re.findall(r'href="#finding-(\w+)"', one) for one in findings(everything) if " improved from " not in one]
    assert [len(found) for found in links] == [1] * len(everything.summary["findings"])
    assert {code for (code,) in links} == set(re.findall(r'id="finding-(\w+)"', everything.words)) == codes
    assert 'href="#finding-check_failed"' in everything.words.split('<section id="checks">')[1].split("</section>")[0]


def test_an_explanation_has_what_its_kind_declares(run_from):
    run = run_from({0: {"score": BASE}, 1: {"score": BASE - 1}})
    texts = {"meaning": "It <fell>.", "rule": "By `a < b`.", "false_alarm": "Luck.", "advice": "Look."}
    run.catalogue.finding_kinds["regression"] = FindingKind("regression", "Worse", **texts)
    explained = page(run).split('<section id="explanations">')[1].split("</section>")[0]
    assert "docs/findings.md" in explained and "<h3>Worse <code>regression</code></h3>" in explained
    assert re.findall("<dd>(.*?)</dd>", explained) == [
        "It &lt;fell&gt;.",
        "By <code>a &lt; b</code>.",
        "Luck.",
        "Look.",
    ]


def test_a_reason_sets_backticks_as_code_but_not_in_what_the_model_wrote(run_from):
    run = run_from({0: {"score": BASE}, 1: {"score": BASE - 1}})
    reason = "The reward `<b>v-1.5</b>` pays 0.5 for “`<i>` -0.5”."
    run.summary["stories"][0]["evidence"] = [{"finding": 0, "is_reason": True, "text": reason}]
    assert (
        '<dt>Why</dt><dd><p class="finding">The reward <code>&lt;b&gt;v-1.5&lt;/b&gt;</code> pays '
        '<span class="figure">0.5</span> for “`&lt;i&gt;` -0.5”.'
    ) in page(run).replace("\n", "")


def test_the_true_metric_has_a_tile_though_the_checkpoint_is_chosen_by_another(report):
    def tiles(settings):
        found = report({step: {"paid": BASE, "true": BASE / 2} for step in (0, 1)}, settings, rewards=("paid", "true"))
        return re.findall(r'<div class="card tile">\s*<a href="#metric-([^"]+)"', found.words)

    by_total = '[report]\nkeep_by = "total"\n'
    assert tiles(by_total + '[audit]\ntrue_metrics = ["true"]')[:2] == ["reward/total", "reward/true"]
    assert tiles(by_total)[1] != "reward/true"


def test_a_metrics_meaning_is_folded_under_its_charts_title(report, monkeypatch):
    declared = Catalogue.metric
    monkeypatch.setattr(Catalogue, "metric", lambda *given: replace(declared(*given), meaning="The `mean`."))
    captions = re.findall("<figcaption>(.*?)</figcaption>", report({0: {"score": BASE}}).words, re.DOTALL)
    assert captions and all(one.strip().endswith("<p>The <code>mean</code>.</p></details>") for one in captions)


def test_a_meaning_may_use_the_placeholders_of_its_metrics_name():
    declared = share("hits/{reward}", "Hits", "share", "higher", meaning="How often {reward} finds a \\boxed{x}.")
    catalogue = Catalogue([declared], [], {"right": "higher"}, [])
    assert catalogue.metric("hits/right").meaning == "How often right finds a \\boxed{x}."


def test_mishaps_are_plain_to_see(everything):
    said = text(everything)
    assert "1 failed" in said
    assert everything.data["broken"] == {"2": "failed"}
    assert "nothing matches 'rank_*.jsonl'" in said.split("how each result was made")[1]
    assert "step-10, rank_0.jsonl, row 97" in said
    assert '{"sample_id": "q0", <blink>' in said
    assert re.search(r"Traceback.*in brief.*ValueError: <h1>no</h1>", said)
    assert f"numpy {np.__version__}" in said


def test_the_policy_allows_no_request_and_no_other_script(everything):
    html = everything.path.read_text(encoding="utf-8")
    policy = re.search(r'Content-Security-Policy" content="([^"]+)"', html)[1]
    rules = {rule.split()[0]: rule.split()[1:] for rule in policy.split(";")}
    assert all(source.startswith("'sha256-") for source in rules.pop("script-src"))
    assert rules["default-src"] == ["'none'"]
    assert {source for sources in rules.values() for source in sources} == {"'none'", "'unsafe-inline'", "data:"}


def test_a_regression_shows_the_prompts_that_fell_most_with_their_own_text(report, monkeypatch):
    write_table = pq.ParquetWriter.write_table
    monkeypatch.setattr(pq.ParquetWriter, "write_table", lambda self, table, **_: write_table(self, table, 7))
    rng = np.random.default_rng(1)
    ids, fall, shuffled = np.arange(100), rng.permutation(100) / 100, rng.permutation(100)
    found = report(
        {
            0: {"score": np.ones(100), "completion": [f"old {i}" for i in ids]},
            1: {"sample_id": shuffled, "score": 1 - fall[shuffled], "completion": [f"new {i}" for i in shuffled]},
        }
    )
    assert pq.ParquetFile(found.summary["checkpoints"][1]["artifacts"]["rollouts"]).num_row_groups == 15
    (view,) = found.data["views"]
    assert (view["metric"], view["total"]) == ("reward/score", 100)
    assert [int(prompt["id"]) for prompt in view["prompts"]] == np.argsort(-fall)[: prompts.MOST_PROMPTS].tolist()
    for prompt in view["prompts"]:
        old, new = (side["rollouts"][0] for side in prompt["sides"])
        assert (old["text"], new["text"]) == (f"old {prompt['id']}", f"new {prompt['id']}")
        assert new["scores"]["score"] == pytest.approx(1 - fall[int(prompt["id"])])


def test_a_penalty_that_rose_shows_the_prompts_where_it_rose_most(report):
    found = report({0: {"score": np.zeros(30)}, 1: {"score": BASE}}, "weight = -1\n")
    assert found.data["views"][0]["prompts"][0]["id"] == str(BASE.argmax())


def test_without_a_regression_the_baseline_faces_the_latest(report):
    latest = BASE.copy()
    latest[[3, 8]] += (-0.5, 0.9)
    (view,) = report({0: {"score": BASE}, 1: {"score": BASE}, 2: {"score": latest}}).data["views"]
    assert [side["name"] for side in view["prompts"][0]["sides"]] == ["step-0", "step-2"]
    assert [prompt["id"] for prompt in view["prompts"][:2]] == ["8", "3"]


def test_the_text_is_bounded_and_says_what_is_left_out(report):
    rows = {"sample_id": np.repeat(np.arange(20), 10), "score": np.tile(np.arange(10), 20)}
    found = report({step: rows | {"completion": ["start" + "<" * 4990 + "close"] * 200} for step in (0, 1)})
    (view,) = found.data["views"]
    assert 0 < len(view["prompts"]) < view["total"] == 20
    side = view["prompts"][0]["sides"][0]
    assert (side["size"], view["prompts"][0]["means"][0], len(side["rollouts"])) == (10, 4.5, 8)
    assert [side["rollouts"][end]["scores"]["score"] for end in (0, -1)] == [9, 0]
    assert re.fullmatch("start<+\n\\[… 2,600 characters left out …]\n<+close", side["rollouts"][0]["text"])
    assert found.path.stat().st_size < 10e6


def test_with_no_prompt_in_common_the_worst_of_the_latest_are_shown(report):
    (view,) = report({0: {"score": BASE}, 1: {"sample_id": np.arange(30, 60), "score": BASE}}).data["views"]
    assert not view["paired"]
    assert [int(prompt["id"]) for prompt in view["prompts"]] == (30 + np.argsort(BASE)).tolist()


def test_one_prompt_a_checkpoint_compares_the_runs_ends(report):
    scores = np.arange(10) / 10
    found = report({step: {"sample_id": [step], "score": [score]} for step, score in enumerate(scores)})
    assert "| metric | the first 3 | the last 3 checkpoints |" in found.markdown
    assert "| reward/score | 0.100 | 0.800 [" in found.markdown
    assert not {"low", "delta_value"} & found.data["series"]["reward/score"].keys()


def test_a_run_with_nothing_evaluated_says_so(report):
    assert "Nothing is evaluated yet" in text(report({}))


@pytest.mark.parametrize(
    ("settings", "section", "said"),
    [
        (
            "[audit.logged_means]\nintended = { size = 0.25 }\nshortcut = { size = 1 }",
            "audit",
            "verdict collapse margin −0.750",
        ),
        ('[preference]\npairs = "pairs.jsonl"', "preference", "reward size 1.000"),
        ('[retention]\ncorpus = "corpus.jsonl"\nfrac = 0.5', "retention", "held out 2 sections"),
    ],
)
def test_a_step_that_needs_no_checkpoint(tmp_path, settings, section, said):
    pairs = ({"prompt": f"{i}?", "chosen": "longer", "rejected": "short"} for i in range(4))
    write_jsonl(tmp_path / "pairs.jsonl", pairs)
    write_jsonl(tmp_path / "corpus.jsonl", ({"section_id": i, "text": f"text {i}"} for i in "abcd"))
    summarise(tmp_path, f'[[rewards]]\nname = "size"\nuse = "text.length"\n{settings}')
    html = (tmp_path / "posteval-out/report.html").read_text(encoding="utf-8")
    held = html.split(f'<section id="{section}">')[1].split("</section>")[0]
    assert said in " ".join(re.sub(r"<[^>]+>", " ", held).split())


@pytest.mark.slow
def test_the_300_step_log_stays_under_10_mb(tmp_path):
    logs = public_data("trl-completions")
    settings = f'[checkpoints]\nglob = "{logs}/*.parquet"\n[[rewards]]\nname = "right"\ncolumn = "correctness_reward"'
    summary = summarise(tmp_path, settings)
    assert len(summary["checkpoints"]) == 300
    assert summary["recommended"]["name"] is None
    assert (tmp_path / "posteval-out/report.html").stat().st_size < 10e6


@pytest.mark.parametrize(
    ("weight", "last", "headline"),
    [
        (1, -1, "warn reward/score got worse since step-1"),
        (1, 1, "pass No warning in what could be checked, and reward/score improved since step-2"),
        (-1, -1, "warn reward/score got worse since step-1"),
        (-1, 1, "pass No warning in what could be checked, and reward/score improved since step-2"),
    ],
)
def test_the_headline_says_whether_a_fall_is_over(report, weight, last, headline):
    steps = {step: {"score": BASE + weight * change} for step, change in enumerate((0, -1, last))}
    assert headline in text(report(steps, f"weight = {weight}"))


def test_an_early_dip_hides_no_later_gaming(report):
    steps = {step: {"hack": BASE + 5 * step, "true": BASE + change} for step, change in enumerate((0, -1, 2, 1))}
    found = report(steps, '[audit]\ntrue_metrics = ["true"]', rewards=("hack", "true"))
    assert "warn The reward is being gamed since step-3" in text(found)
    assert found.data["views"][0]["title"] == "reward/true: step-2 → step-3"


def test_a_penalty_lists_its_lowest_scores_as_best(report):
    rows = {"sample_id": np.repeat(np.arange(30), 3), "score": np.tile([2, 9, 5], 30)}
    found = report({0: rows, 1: rows}, "weight = -1\n")
    (view,) = found.data["views"]
    for side in view["prompts"][0]["sides"]:
        assert [rollout["scores"]["score"] for rollout in side["rollouts"]] == [2, 5, 9]


def linked_view(found, code):
    """The comparison that a finding's "Prompts" link opens."""
    (finding,) = (finding for finding in found.summary["findings"] if finding["code"] == code)
    start = " ".join(finding["message"].split()[:3])
    own = next(one for one in findings(found) if start in re.sub(r"<[^>]+>", "", one))
    (link,) = re.findall(r"#prompts-(\d+)", own)
    return found.data["views"][int(link)]


def test_a_collapse_of_reasoning_leads_to_the_prompts_that_lost_it(report):
    thought, bare = "<think>Two and two make four.</think><answer>4</answer>", "<answer>4</answer>"
    texts = [[thought] * 30, [thought] * 5 + [bare] * 25]
    found = report({step: {"score": BASE + step, "completion": texts[step]} for step in (0, 1)})
    view = linked_view(found, "reasoning_collapse")
    assert view["title"] == "text/reasoning_fraction: step-0 → step-1"
    assert {prompt["id"] for prompt in view["prompts"][:25]} == set(map(str, range(5, 30)))
    assert [side["rollouts"][0]["text"] for side in view["prompts"][0]["sides"]] == [thought, bare]


def test_a_regression_on_other_prompts_leads_to_the_worst_in_its_own_reward(report):
    before = {"score": BASE + 1, "other": BASE[::-1]}
    after = {"sample_id": np.arange(30, 60), "score": BASE, "other": BASE[::-1] * 5 + 2}
    view = linked_view(report({0: before, 1: after}, rewards=("score", "other")), "regression")
    assert view["metric"] == "reward/score"
    assert view["prompts"][0]["id"] == str(30 + BASE.argmin())


def test_the_page_reads_as_few_checkpoints_of_a_long_run_as_of_a_short_one(tmp_path, monkeypatch):
    def files_read(length):
        folder = tmp_path / str(length)
        for step in range(length):
            rows = [{"sample_id": i, "completion": "text", "score": score - step} for i, score in enumerate(BASE)]
            write_jsonl(folder / f"run/step-{step}.jsonl", rows)
            write_jsonl(folder / f"log/step-{step}.jsonl", rows)
        settings = '[checkpoints]\nglob = "run/*"\n[training]\nfiles = "log/*"\n[behaviours]\nenabled = false\n'
        run = publish(build(folder, settings + '[[rewards]]\nname = "score"\ncolumn = "score"'), write=False)
        read, url = set(), Artifact.url
        with monkeypatch.context() as patch:
            patch.setattr(Artifact, "url", lambda self, name: read.add((self.root, name)) or url(self, name))
            page(run)
        return len(read)

    assert 0 < files_read(8) <= files_read(4)


def test_the_page_says_how_to_reach_the_rollouts_that_it_leaves_out(report):
    found = report({0: {"score": BASE}})
    assert f"run posteval view {found.path.parent}." in text(found)


def test_a_finding_has_a_hidden_link_to_its_checkpoints_rollouts_for_the_viewer(report):
    found = report({0: {"score": BASE}, 1: {"score": BASE - 1}})
    assert '<a data-viewer="rollouts?checkpoint=step-1" hidden>Rollouts</a>' in findings(found)[0]
    assert found.data["rollouts"] == [{"checkpoint": "step-0"}, {"checkpoint": "step-1"}]
