"""report.html: one file that opens offline. The templates write the words and tables, and a script draws the charts."""

import re
import shlex
from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.metadata import distribution
from pathlib import Path
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape

from posteval.core.config import Config
from posteval.core.report.checks import CHECK_CODES
from posteval.core.report.page import provenance
from posteval.core.report.page.onward import rollouts_link, splits_with_rollouts, viewer_link
from posteval.core.report.page.prompts import Comparisons, clipped
from posteval.core.report.page.sections import sections
from posteval.core.report.page.series import chart_data
from posteval.core.results import words
from posteval.core.results.overview import Overview
from posteval.core.results.run import Run
from posteval.core.results.telling import behaviour_facts
from posteval.core.version import __version__

TEMPLATES = Path(__file__).with_name("templates")
CORE = Path(__file__).parents[2]
"""Each step keeps its section's templates in its own folder."""
SCRIPTS = ("common.js", "charts.js", "prompts.js", "links.js", "served.js")

_CODE = r"(?<!`)`(?P<code>[^`]+)`(?!`)"
_PROSE = re.compile(
    rf"(?P<quoted>“[^”]*”)|{_CODE}"
    r"|(?P<range>\[[-+−\d.,e]+, [-+−\d.,e]+\])|(?P<basis>\(95% interval[^)]*\))"
    r"|(?P<figure>(?<![\w.\-/@])(?:[-+−]?\d+\.\d+(?:e[-+]\d+)?|\d+%)(?![\w/]))"
)


def page(run: Run[Config]) -> str:
    overview = Overview(run)
    shown, comparisons = list(sections(overview)), Comparisons(overview)
    views = comparisons.views
    titles = {section.id: section.title for section in shown} | {"data": "Data"}
    training = overview.training and chart_data(overview.training)
    with_rollouts = splits_with_rollouts(run)
    codes = dict.fromkeys(finding["code"] for finding in run.summary["findings"])
    scripts, allowed = embedded_scripts(tuple(TEMPLATES / name for name in SCRIPTS))
    template = environment().get_template("page.html")
    return template.render(
        summary=run.summary,
        overview=overview,
        run=run,
        config=run.config,
        sections=shown,
        section_titles=titles | ({"checks": "Checks"} if run.summary["checks"] else {}),
        finding_kinds=sorted(map(run.catalogue.finding, codes), key=lambda kind: kind.rank),
        views=views,
        prompts_link=comparisons.link,
        data=chart_data(overview) | {"views": views, "training": training, "with_rollouts": with_rollouts},
        has_rollouts=bool(with_rollouts),
        view_command=f"posteval view {shlex.quote(run.config.store)}",
        scripts=scripts,
        allowed_scripts=allowed,
    )


def _anchor(metric: str, split: str = "eval") -> str:
    return f"metric-{'train:' if split == 'train' else ''}{quote(metric, safe='/@')}"


def _prose(message: str) -> Markup:
    """A sentence in which the figures stand out, their intervals recede, and `backticks` set code. What it “quotes”
    is a model's own text, and stays as it is."""

    def marked(match: re.Match[str]) -> str:
        if match["quoted"]:
            return match[0]
        if match["code"]:
            return f"<code>{match['code']}</code>"
        typeset = re.sub(r"(?<!e)-(?=\d)", "−", match[0])
        return f'<span class="{match.lastgroup}">{typeset}</span>'

    return Markup(_PROSE.sub(marked, str(escape(message))))


def _with_code(text: str) -> Markup:
    """Escaped, with whatever stands in `backticks` set as code."""
    return Markup(re.sub(_CODE, r"<code>\1</code>", str(escape(text))))


@cache
def environment() -> Environment:
    made = Environment(
        loader=FileSystemLoader([TEMPLATES, CORE]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    made.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    made.filters |= {"number": words.number, "anchor": _anchor, "prose": _prose, "clipped": clipped}
    made.filters |= {"count": words.count, "dated": words.dated, "behaviour_facts": behaviour_facts}
    made.filters["with_code"] = _with_code
    made.globals |= {"is_clear": words.is_clear, "provenance": provenance, "version": __version__}
    made.globals |= {"viewer_link": viewer_link, "rollouts_link": rollouts_link, "CHECK_CODES": CHECK_CODES}
    return made


@cache
def embedded_scripts(own: tuple[Path, ...]) -> tuple[list[str], str]:
    """Plotly and these scripts, and their hashes for the Content-Security-Policy, under which no other can run."""
    # Found through its metadata, since importing Plotly's Python takes longer than writing the page.
    plotly = Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
    scripts = [path.read_text(encoding="utf-8") for path in (plotly, *own)]
    hashes = (b64encode(sha256(script.encode()).digest()).decode() for script in scripts)
    return scripts, " ".join(f"'sha256-{digest}'" for digest in hashes)
