"""Calling a reward function as TRL or verl would. This runs inside a worker process."""

import asyncio
import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from posteval.core.errors import InputError

Parameters = Mapping[str, inspect.Parameter]
Rows = dict[str, list[Any]]
"""Columns: `prompt`, `completion`, `ground_truth` where there is one, and the input's other fields by name."""


@dataclass(frozen=True)
class Call:
    """How a function is called."""

    convention: str | None = None
    """"trl" or "verl". None: verl where it has a parameter `solution_str` or `solution_strs`."""
    messages: bool | None = None
    """Whether completions are message lists. None: as the prompts and the source suggest, if that works."""
    component: str = "score"
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """One row's result: a score, an error, or neither where the function returned None."""

    score: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    stopped: bool = False
    """The error is a timeout or a crash, which may not come again, rather than an exception."""


class Caller:
    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self.call, self.options = call, call.options
        if _is_a_factory(function, call.options):
            function, self.options = _made_by(function, call.options), {}
        self.function, self.parameters = function, inspect.signature(function).parameters
        is_verls = bool({"solution_str", "solution_strs"} & self.parameters.keys())
        self.is_verl = call.convention == "verl" if call.convention else is_verls
        self.takes_one_row = self.is_verl and "solution_strs" not in self.parameters
        self.reads_messages = _reads_messages(function)
        self.loop = asyncio.new_event_loop()  # one for all calls: an async client is bound to the first it meets

    def score(self, rows: Rows) -> list[Outcome]:
        count = len(rows["completion"])
        if count == 1 or not self.takes_one_row:
            try:
                return [self._outcome(result) for result in (self._verl(rows) if self.is_verl else self._trl(rows))]
            except (Exception, SystemExit) as error:
                if count == 1:
                    return [Outcome(error=_traceback(error))]
        # Row by row: verl's way, and how one bad row is kept from costing a batch its other scores.
        return [self.score(part(rows, [index]))[0] for index in range(count)]

    def _verl(self, rows: Rows) -> list[Any]:
        records = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
        columns = {name: rows[name] for name in ("ground_truth",) if name in rows} | {
            "data_source": [record.get("data_source") for record in records],
            "solution_str": rows["completion"],
            "extra_info": [record.get("extra_info") or record for record in records],
        }
        if self.takes_one_row:
            return [self._invoke({name: column[0] for name, column in columns.items()})]
        return _one_per_row(self._invoke({f"{name}s": column for name, column in columns.items()}), len(records))

    def _trl(self, rows: Rows) -> list[Any]:
        messages = self.call.messages
        if messages is not None:
            return self._trl_with(rows, messages)
        messages = self.reads_messages or isinstance(rows["prompt"][0], list)
        try:
            return self._trl_with(rows, messages)
        except Exception as first:
            # TRL logs a conversation as plain text, so a log doesn't say which form the function was given.
            if not _blames_the_form(first):
                raise
            try:
                return self._trl_with(rows, not messages)
            except Exception as second:
                raise (first if _blames_the_form(second) else second) from None

    def _trl_with(self, rows: Rows, messages: bool) -> list[Any]:
        prompts, completions = rows["prompt"], rows["completion"]
        if messages:
            prompts = [p if isinstance(p, list) else [{"role": "user", "content": p}] for p in prompts]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        results = self._invoke(
            {name: rows["ground_truth"] for name in ("solution", "answer") if "ground_truth" in rows}
            | {"completion_ids": None}
            | {name: column for name, column in rows.items() if name not in ("prompt", "completion")}
            | {"prompts": prompts, "completions": completions, "log_extra": _ignore, "log_metric": _ignore}
            | {"trainer_state": SimpleNamespace(global_step=rows["step"][0]) if "step" in rows else None}
        )
        return _one_per_row(results, len(completions))

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        for name in _required(self.parameters):
            if name not in arguments and name not in self.options:
                raise ValueError(
                    f"it takes {name!r}, which the shards don't have. Map or `join` it under [shards], or give it in "
                    f"`options`. In {'verl' if self.is_verl else 'TRL'}'s convention it can take {', '.join(arguments)}"
                )
        if not _takes_any_keyword(self.parameters):
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        result = self.function(**arguments | self.options)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _outcome(self, result: Any) -> Outcome:
        if not isinstance(result, dict):
            return Outcome(_number(result))
        if self.call.component not in result:
            raise ValueError(f"it returned {', '.join(map(str, result))}, but no {self.call.component!r}")
        plain = {str(key): value.tolist() if hasattr(value, "tolist") else value for key, value in result.items()}
        numbers = {k: float(v) for k, v in plain.items() if isinstance(v, int | float) and math.isfinite(v)}
        numbers.pop(self.call.component, None)
        return Outcome(_number(result[self.call.component]), numbers)


def _required(parameters: Parameters) -> list[str]:
    named = (p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


def _takes_any_keyword(parameters: Parameters) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _is_a_factory(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """A class, or a function that takes settings and no rows, as open-r1's `get_…_reward` do."""
    parameters = inspect.signature(function).parameters
    takes_rows = _takes_any_keyword(parameters) or {"completions", "solution_str", "solution_strs"} & parameters.keys()
    return inspect.isclass(function) or (not takes_rows and set(_required(parameters)) <= options.keys())


def _made_by(factory: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    problem = f"{getattr(factory, '__name__', 'The reward')} takes no completions, and called with `options` it"
    try:
        made = factory(**options)
    except Exception as error:
        raise InputError(f"{problem} fails:\n{_traceback(error)}") from None
    if not callable(made):
        raise InputError(f"{problem} makes no function. Give it a parameter `completions` or `solution_str`.")
    return made


def _reads_messages(function: Callable[..., Any]) -> bool:
    """Told from the source, since a function that catches its own errors would just pay 0 for plain text."""
    try:
        return bool(re.search(r"""\[0\]\[["']content["']\]""", inspect.getsource(getattr(function, "func", function))))
    except (OSError, TypeError):
        return False


def _blames_the_form(error: Exception) -> bool:
    signs = ("string ind", "'str' object", "'list'", "not list")
    return isinstance(error, TypeError | AttributeError | IndexError) and any(sign in str(error) for sign in signs)


def _one_per_row(results: Any, count: int) -> list[Any]:
    results = results.tolist() if hasattr(results, "tolist") else results
    if isinstance(results, str | dict) or not isinstance(results, Iterable):
        raise ValueError(f"it returned a {type(results).__name__}, where the trainer takes a list with a score per row")
    if len(results := list(results)) != count:
        raise ValueError(f"it returned {len(results)} scores for {count} completions")
    return results


def part(rows: Rows, indices: Iterable[int]) -> Rows:
    return {name: [column[index] for index in indices] for name, column in rows.items()}


def _number(result: Any) -> float | None:
    if result is None or math.isnan(number := float(result)):
        return None
    if math.isinf(number):
        raise ValueError(f"it returned {number}")
    return number


def _ignore(*arguments: Any, **keywords: Any) -> None:
    """Stands in for the trainer's loggers."""


def _traceback(error: BaseException) -> str:
    explained = traceback.TracebackException.from_exception(error)
    explained.stack[:] = [frame for frame in explained.stack if frame.filename != __file__]
    return "".join(explained.format(chain=False))[-4_000:]
