"""Calling a reward function as its trainer would. This runs inside a worker process."""

import inspect
import math
import re
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from posteval.core.errors import InputError
from posteval.core.rewards.conventions import TRL, VERL, Rows, convention_of, trl_arguments

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

T = TypeVar("T")
Parameters = Mapping[str, inspect.Parameter]

LARGEST_SCORE = 1e18
"""Beyond this a score's square overflows float32. Such a number is a marker for a failure, not a reward."""


@dataclass(frozen=True)
class Call:
    """How a function is called."""

    convention: str | None = None
    """"trl", "verl" or "openrlhf". None: as its parameters show."""
    messages: bool | None = None
    """Whether completions are message lists. None: as the log and the source suggest, if that works."""
    component: str = "score"
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Outcome:
    """One row's result: a score, an error, or neither where the function returned None."""

    score: float | None = None
    components: dict[str, float] = field(default_factory=dict)
    error: str | None = None
    apart: bool = False
    """The function takes a batch, and scored this row without some others of its group."""


@dataclass(frozen=True)
class FailedCall:
    """A call gave no result for any of its rows."""

    error: str
    stopped: bool = False
    """Its process was stopped or crashed, which costs far more than an exception."""


class MissingArgumentError(InputError):
    """The function needs an argument that no row has, so there is no use in trying other rows."""


class Caller:
    def __init__(self, function: Callable[..., Any], call: Call) -> None:
        self.call, self.options = call, call.options
        if call.convention != "openrlhf" and _is_a_factory(function, call.options):
            function, self.options = _made_by(function, call.options), {}
        self.function, self.parameters = function, inspect.signature(function).parameters
        self.convention = convention_of(call.convention, self.parameters)
        self.required, self.takes_any_keyword = _required(self.parameters), _takes_any_keyword(self.parameters)
        self.reads_messages = _reads_messages(function)

    @cached_property
    def loop(self) -> "AbstractEventLoop":
        """One for all calls, since an async client is bound to the first loop that it meets."""
        import asyncio  # slow to import, and only an async function needs it

        return asyncio.new_event_loop()

    def score(self, rows: Rows) -> list[Outcome] | FailedCall:
        if self.convention is TRL:
            return self._outcomes(self._trl, rows)
        columns = self.convention.arguments(rows)
        if not self.convention.takes_one_row:
            return self._outcomes(lambda arguments: _one_per_row(self._invoke(arguments), len(rows)), columns)
        if self.convention is VERL and "prompt" in self.parameters:  # not verl's: math.symbolic reads it
            columns["prompt"] = rows.prompts
        each = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
        results = (self._outcomes(self._one_row, arguments) for arguments in each)
        return [Outcome(error=result.error) if isinstance(result, FailedCall) else result[0] for result in results]

    def _outcomes(self, call: Callable[[T], list[Any]], given: T) -> list[Outcome] | FailedCall:
        try:
            results = call(given)
        except MissingArgumentError:
            raise
        except (Exception, SystemExit) as error:
            return FailedCall(_traceback(error))
        return [self._outcome(result) for result in results]

    def _one_row(self, arguments: dict[str, Any]) -> list[Any]:
        if self.convention is VERL:
            return [self._invoke(arguments)]
        result = self.function(*([value] for value in arguments.values()), **self.options)
        return [_openrlhf_result(self._awaited(result))]

    def _trl(self, rows: Rows) -> list[Any]:
        messages = self.call.messages
        if messages is not None:
            return self._trl_with(rows, messages)
        messages = self.reads_messages or any(rows.prompt_messages) or any(rows.turns)
        try:
            return self._trl_with(rows, messages)
        except Exception as first:
            # TRL used to log a conversation as plain text, so a log doesn't say which form the function was given.
            if not _blames_the_form(first):
                raise
            try:
                return self._trl_with(rows, not messages)
            except Exception as second:
                raise (first if _blames_the_form(second) else second) from None

    def _trl_with(self, rows: Rows, messages: bool) -> list[Any]:
        return _one_per_row(self._invoke(trl_arguments(rows, messages)), len(rows))

    def _invoke(self, arguments: dict[str, Any]) -> Any:
        for name in self.required:
            if name not in arguments and name not in self.options:
                raise MissingArgumentError(
                    f"it takes {name!r}, which the shards don't have. Name the dataset under [data], map the field "
                    f"under [shards], or give it in `options`. In {self.convention.trainer}'s convention it can take "
                    f"{', '.join(arguments)}."
                )
        if not self.takes_any_keyword:
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        return self._awaited(self.function(**arguments | self.options))

    def _awaited(self, result: Any) -> Any:
        return self.loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def _outcome(self, result: Any) -> Outcome:
        """A bad value is an error of its own row, and costs the call's other rows nothing."""
        component = self.call.component
        try:
            if not isinstance(result, dict):
                return Outcome(_number(result))
            if component not in result:
                raise ValueError(f"it returned {', '.join(map(str, result))}, but no {component!r}")
            plain = {str(key): _plain(value) for key, value in result.items() if key != component}
            numbers = {k: float(v) for k, v in plain.items() if isinstance(v, int | float) and abs(v) <= LARGEST_SCORE}
            return Outcome(_number(result[component]), numbers)
        except Exception as error:
            return Outcome(error=_traceback(error))


def _openrlhf_result(result: Any) -> Any:
    """One row's. OpenRLHF trains on `rewards`; `scores` and `extra_logs` are only logged."""
    if not isinstance(result, dict):  # as its older versions took it
        return _only(result)
    if "rewards" not in result:
        raise ValueError(f"it returned {', '.join(map(str, result))}, but no 'rewards'")
    logged = (result.get("extra_logs") or {}) | {name: result[name] for name in ("scores",) if name in result}
    first = {name: v[0] if isinstance(v := _plain(value), list) and v else v for name, value in logged.items()}
    return first | {"score": _only(result["rewards"])}


def _only(result: Any) -> Any:
    result = _plain(result)
    return _one_per_row(result, 1)[0] if isinstance(result, list | tuple) else result


def _plain(value: Any) -> Any:
    """An array or a tensor as Python's own lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _required(parameters: Parameters) -> list[str]:
    named = (p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    return [parameter.name for parameter in named if parameter.default is parameter.empty]


def _takes_any_keyword(parameters: Parameters) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())


def _is_a_factory(function: Callable[..., Any], options: dict[str, Any]) -> bool:
    """A class, or a function that takes settings and no rows, as open-r1's `get_…_reward` do."""
    parameters = inspect.signature(function).parameters
    of_rows = {"completions", "completion_ids", "solution_str", "solution_strs", "queries"}
    takes_rows = _takes_any_keyword(parameters) or of_rows & parameters.keys()
    return inspect.isclass(function) or (not takes_rows and set(_required(parameters)) <= options.keys())


def _made_by(factory: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    problem = f"{getattr(factory, '__name__', 'The reward')} takes no completions, so it was called as a factory"
    try:
        made = factory(**options)
    except Exception as error:
        raise InputError(f"{problem}, with `options`. That failed:\n{_traceback(error)}") from None
    if not callable(made):
        raise InputError(
            f"{problem}, but it returned no function. Give it a parameter `completions` or `solution_str`."
        )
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
    results = _plain(results)
    if isinstance(results, str | dict) or not isinstance(results, Iterable):
        raise ValueError(f"it returned a {type(results).__name__}, where the trainer takes a list with a score per row")
    if len(results := list(results)) != count:
        raise ValueError(f"it returned {len(results)} scores for {count} completions")
    return results


def _number(result: Any) -> float | None:
    if result is None or math.isnan(number := float(result)):
        return None
    if math.isinf(number):
        raise ValueError(f"it returned {number}")
    if abs(number) > LARGEST_SCORE:
        raise ValueError(too_large(number))
    return number


def too_large(score: float) -> str:
    return f"its score is {score:g}, which is too large to average. For a row that can't be scored, return None"


def _traceback(error: BaseException) -> str:
    explained = traceback.TracebackException.from_exception(error)
    explained.stack[:] = [frame for frame in explained.stack if frame.filename != __file__]
    return "".join(explained.format(chain=False))[-4_000:]
