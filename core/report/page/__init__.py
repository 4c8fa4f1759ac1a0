"""report.html: one file that opens offline. The templates write the words and tables, and a script draws the charts."""

import re
from base64 import b64encode
from functools import cache, partial
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from posteval import __version__
from posteval.core.report import glossary, words
from posteval.core.report.history import History
from posteval.core.report.overview import Json, Overview, count, is_clear
from posteval.core.report.page import provenance
from posteval.core.report.page.prompts import clipped, prompt_views
from posteval.core.report.page.sections import sections
from posteval.core.report.page.series import chart_data
from posteval.core.retention.findings import most_forgotten

TEMPLATES = Path(__file__).with_name("templates")
SCRIPTS = ("common.js", "charts.js", "prompts.js", "links.js")

# The section with the evidence for a finding that has no chart, by a word of its code. The rest is under Data.
EVIDENCE = {
    "checks": ("check",),
    "audit": ("pays", "true"),
    "retention": ("slice", "section", "loss"),
    "preference": ("preferences", "length", "answers", "label", "annotators", "tokenizers"),
}

_FIGURE = re.compile(
    r"(?P<range>\[[-+−\d.,e]+, [-+−\d.,e]+\])|(?P<basis>\(95% interval[^)]*\))"
    r"|(?P<figure>(?<![\w.\-/@])(?:[-+−]?\d+\.\d+(?:e[-+]\d+)?|\d+%)(?![\w/]))"
)


def page(summary: Json, history: History) -> str:
    overview = Overview(summary)
    shown, views = list(sections(overview, history.config)), prompt_views(overview, history)
    anchors = {section.id for section in shown} | ({"checks"} if summary["checks"] else set())
    losses = history.having("retention/loss")
    scripts, allowed = _scripts()
    template = _environment().get_template("page.html")
    return template.render(
        summary=summary,
        overview=overview,
        history=history,
        config=history.config,
        sections=shown,
        views=views,
        forgotten=most_forgotten(history, losses[-1]) if losses else [],
        data=chart_data(overview) | {"views": views},
        direction=partial(glossary.direction, config=history.config),
        section_for=partial(_section_for, anchors=anchors),
        scripts=scripts,
        allowed_scripts=allowed,
    )


def _section_for(code: str, anchors: set[str]) -> str:
    known = (name for name, marks in EVIDENCE.items() if name in anchors and set(marks) & set(code.split("_")))
    return next(known, "data")


def _anchor(metric: str) -> str:
    return f"metric-{quote(metric, safe='/@')}"


def _prose(message: str) -> Markup:
    """A sentence in which the figures stand out, and their intervals recede."""

    def marked(match: re.Match[str]) -> str:
        typeset = re.sub(r"(?<!e)-(?=\d)", "−", match[0])
        return f'<span class="{match.lastgroup}">{typeset}</span>'

    return Markup(_FIGURE.sub(marked, str(escape(message))))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters |= {"number": words.number, "anchor": _anchor, "prose": _prose, "clipped": clipped}
    environment.filters |= {"count": count, "term": glossary.term, "breakdown": glossary.breakdown}
    environment.globals |= {"is_clear": is_clear, "provenance": provenance, "version": __version__}
    return environment


@cache
def _scripts() -> tuple[list[str], str]:
    """The scripts, and their hashes for the Content-Security-Policy, under which no other can run."""
    # Found through its metadata, since importing Plotly's Python takes longer than writing the page.
    plotly = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    scripts = [path.read_text(encoding="utf-8") for path in (plotly, *(TEMPLATES / name for name in SCRIPTS))]
    hashes = (b64encode(sha256(script.encode()).digest()).decode() for script in scripts)
    return scripts, " ".join(f"'sha256-{digest}'" for digest in hashes)
