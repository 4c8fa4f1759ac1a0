"""Calling a reward function as TRL or verl would. This runs inside a worker process."""

import asyncio
import inspect
import math
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

Rows = dict[str, list[Any]]
"""Columns: `prompt`, `completion`, `ground_truth`, and the input's other fields under their own names."""


@dataclass(frozen=True)
class Call:
    """How a function is called."""

    convention: str | None = None
    """"trl" or "verl". None: verl where it has a parameter `solution_str`."""
    messages: bool | None = None
    """Whether completions are message lists. None: where the prompts are, unless only the other form works."""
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
        self.function, self.call = function, call
        self.parameters = inspect.signature(function).parameters
        self.is_verl = call.convention == "verl" if call.convention else "solution_str" in self.parameters
        self.loop = asyncio.new_event_loop()  # one for all calls: an async client is bound to the first it meets

    def score(self, rows: Rows) -> list[Outcome]:
        count = len(rows["completion"])
        if count == 1 or not self.is_verl:
            try:
                return [self._outcome(result) for result in (self._verl(rows) if self.is_verl else self._trl(rows))]
            except (Exception, SystemExit) as error:
                if count == 1:
                    return [Outcome(error=_traceback(error))]
        # Row by row: verl's way, and how one bad row is kept from costing a TRL batch its other scores.
        return [self.score(part(rows, [index]))[0] for index in range(count)]

    def _verl(self, rows: Rows) -> list[Any]:
        row = {name: column[0] for name, column in rows.items()}
        known = {"data_source": row.get("data_source"), "solution_str": row["completion"]}
        return [self._invoke(known | {"ground_truth": row["ground_truth"], "extra_info": row.get("extra_info") or row})]

    def _trl(self, rows: Rows) -> list[Any]:
        messages = self.call.messages
        if messages is not None:
            return self._trl_with(rows, messages)
        messages = isinstance(rows["prompt"][0], list)
        try:
            return self._trl_with(rows, messages)
        except (TypeError, AttributeError) as error:
            # TRL logs a conversation as plain text, so a log doesn't say which form the function was given.
            if not any(sign in str(error) for sign in ("string indices", "'str' object", "'list'", "not list")):
                raise
            return self._trl_with(rows, not messages)

    def _trl_with(self, rows: Rows, messages: bool) -> list[Any]:
        prompts, completions = rows["prompt"], rows["completion"]
        if messages:
            prompts = [p if isinstance(p, list) else [{"role": "user", "content": p}] for p in prompts]
            completions = [[{"role": "assistant", "content": text}] for text in completions]
        results = self._invoke(
            {"solution": rows["ground_truth"], "completion_ids": None}
            | {name: column for name, column in rows.items() if name not in ("prompt", "completion")}
            | {"prompts": prompts, "completions": completions, "log_extra": _ignore, "log_metric": _ignore}
            | {"trainer_state": SimpleNamespace(global_step=rows["step"][0]) if "step" in rows else None}
        )
        results = results.tolist() if hasattr(results, "tolist") else results
        if isinstance(results, str | dict) or not isinstance(results, Iterable):
            raise ValueError(f"it returned a {type(results).__name__}, where TRL takes a list with a score per row")
        if len(results := list(results)) != len(completions):
            raise ValueError(f"it returned {len(results)} scores for {len(completions)} completions")
        return results

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        result = self.function(**arguments | self.call.options)
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _outcome(self, result: Any) -> Outcome:
        if not isinstance(result, dict):
            return Outcome(_number(result))
        if self.call.component not in result:
            raise ValueError(f"it returned {', '.join(map(str, result))}, but no {self.call.component!r}")
        numbers = {str(k): float(v) for k, v in result.items() if isinstance(v, int | float) and math.isfinite(v)}
        numbers.pop(self.call.component, None)
        return Outcome(_number(result[self.call.component]), numbers)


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
