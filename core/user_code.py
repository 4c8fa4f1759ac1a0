"""Users' own functions: finding one, knowing when it was edited, and loading it."""

import ast
import hashlib
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from posteval.core.errors import InputError, suggest

if TYPE_CHECKING:
    from posteval.core.store.sources import Digests

ANY_KEYWORD = "**"


@dataclass(frozen=True)
class Mentions:
    """What a function's source shows of the arguments that it reads."""

    names: frozenset[str] = frozenset()
    """The variables that it, and the code that it calls, refer to."""
    strings: frozenset[str] = frozenset()
    """The string constants that could be keywords, as in `kwargs["answer"]`."""
    is_hidden: bool = False
    """It is made by an installed package, whose source isn't read."""
    forwards: bool = False
    """It may hand its keywords on to an installed package."""

    def may_read(self, argument: str) -> bool:
        """Whether it might read this argument. The function isn't imported yet, so this errs towards yes."""
        return self.is_hidden or self.forwards or argument in self.names or argument in self.strings

    def reads(self, argument: str, parameters: Collection[str]) -> bool:
        """Whether it reads this argument. Knowing its parameters keeps a local variable from being taken for one.
        `**kwargs` is listed among them as ANY_KEYWORD."""
        if argument in parameters:
            return self.is_hidden or argument in self.names
        if not {ANY_KEYWORD, "extra_info", "extra_infos"}.intersection(parameters):
            return False  # it has no way to get at a field that is not a parameter
        return self.forwards or argument in self.strings


@dataclass(frozen=True)
class UserFunction:
    """`file.py:name` or `package.module:name`. Planning reads its source, and never runs it."""

    name: str
    code: str
    """A hash of the function and of all that it uses, in its own file and in the modules beside it. Editing
    another function in that file, a comment or the layout leaves it as it is."""
    module: str = field(compare=False)
    file: str = field(compare=False)
    root: str = field(compare=False)
    """The folder that its imports start from."""
    mentions: Mentions = field(default=Mentions(), compare=False)

    @classmethod
    def locate(cls, use: str, digests: "Digests", folder: str = ".") -> "UserFunction":
        from posteval.core.store import fingerprint  # every reward's worker imports this module, and needs no store

        module, _, name = use.rpartition(":")
        if not module or not name:
            raise InputError(f"{use!r} names no function. Write 'my_file.py:function' or 'package.module:function'.")
        if module.endswith(".py"):
            file = digests.file(module).local()
            module, root = _place_in_package(file)
        elif found := _module_file(module, [folder, *sys.path]) or _installed_file(module):
            file, root = found, found.parents[module.count(".") + (found.stem == "__init__")]
        else:
            raise InputError(f"{use}: there is no module {module!r}. Install it, or give its file's path.")
        top = name.partition(".")[0]
        used = [ast.unparse(node) for _, node in _code_used(file, {top}, root, _counts, set())]
        return cls(name, fingerprint(used), module, str(file), str(root), _mentions(file, top, root))

    def __str__(self) -> str:
        return f"{self.module or self.file}:{self.name}"

    def load(self) -> Callable[..., Any]:
        if self.root not in sys.path:
            sys.path.insert(0, self.root)
        try:
            found: Any = importlib.import_module(self.module) if self.module else self._run_file()
        except (Exception, SystemExit) as error:
            raise InputError(f"{self} can't be imported: {type(error).__name__}: {error}") from error
        for part in self.name.split("."):
            if not hasattr(found, part):
                known = (name for name, value in vars(found).items() if callable(value) and name[0] != "_")
                raise InputError(f"{self.file} has no {self.name!r}. {suggest(part, known)}")
            found = getattr(found, part)
        if not callable(found):
            raise InputError(f"{self} is a {type(found).__name__}, not a function.")
        return found

    def _run_file(self) -> ModuleType:
        source = Path(self.file).read_bytes()
        name = f"posteval_user_{hashlib.sha256(self.file.encode() + source).hexdigest()[:16]}"
        if name not in sys.modules:
            module = sys.modules[name] = ModuleType(name)
            module.__file__ = self.file
            try:
                # Not through the import system, whose bytecode cache misses an edit made within a second.
                exec(compile(source, self.file, "exec", dont_inherit=True), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


def _place_in_package(file: Path) -> tuple[str, Path]:
    """A file's module name and import root. One with no relative import runs alone, with no name."""
    if not re.search(rb"(?m)^[ \t]*from +\.", file.read_bytes()):
        return "", file.parent
    root = next(folder for folder in file.parents[1:] if not (folder / "__init__.py").exists())
    return ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__"), root


def _mentions(file: Path, name: str, root: Path) -> Mentions:
    statements = list(_code_used(file, {name}, root, _defines, set()))
    nodes = [node for _, statement in statements for node in ast.walk(statement)]
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    uses_packages = any(
        isinstance(node, ast.Import | ast.ImportFrom)
        and not _is_standard(node)
        and not any(_imports(node, where, root))
        for where, statement in statements
        for node in ast.walk(statement)
    )
    is_def = any(isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name for node in nodes)
    keywords = {node.kwarg.arg for node in nodes if isinstance(node, ast.arguments) and node.kwarg}
    unpacked = _names_in([node.value for node in nodes if isinstance(node, ast.keyword) and node.arg is None])
    return Mentions(
        names=frozenset(node.id for node in nodes if isinstance(node, ast.Name)),
        strings=frozenset(string for string in strings if len(string) < 100),
        is_hidden=not statements or (uses_packages and not is_def),
        forwards=uses_packages and not keywords.isdisjoint(unpacked),
    )


def _is_standard(node: ast.Import | ast.ImportFrom) -> bool:
    modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else [node.module or ""]
    return all(module.partition(".")[0] in sys.stdlib_module_names for module in modules)


def _code_used(
    file: Path,
    names: set[str] | None,
    root: Path,
    counts: Callable[[ast.stmt, set[str]], bool],
    seen: set[tuple[Path, str]],
) -> Iterator[tuple[Path, ast.stmt]]:
    """The statements of a file that `names` (None: everything) can reach, then those of its local imports."""
    if (file, repr(names and sorted(names))) in seen:
        return
    seen.add((file, repr(names and sorted(names))))
    try:
        body = [node for node in ast.parse(file.read_bytes(), str(file)).body if not _never_runs(node)]
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}: {error.msg}.") from None
    wanted, reached = set(names or ()), set[ast.stmt]()
    while fresh := [n for n in body if n not in reached and (names is None or counts(n, wanted))]:
        reached.update(fresh)
        wanted.update(_names_in(fresh))
    if any(name in wanted for name in ("globals", "eval", "exec", "vars")):
        reached = set(body)
    for node in (node for node in body if node in reached):
        yield file, node
        for module, members in _imports(node, file, root):
            yield from _code_used(module, members, root, counts, seen)


def _never_runs(node: ast.stmt) -> bool:
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or (isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'")


def _defines(node: ast.stmt, wanted: set[str]) -> bool:
    """Whether a statement binds a wanted name."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        return node.name in wanted
    if isinstance(node, ast.Import | ast.ImportFrom):
        return _counts(node, wanted)
    if isinstance(node, ast.Assign | ast.AnnAssign):
        return not wanted.isdisjoint(_names_in(node.targets if isinstance(node, ast.Assign) else [node.target]))
    return any(_defines(inner, wanted) for inner in ast.walk(node) if isinstance(inner, ast.stmt) and inner is not node)


def _counts(node: ast.stmt, wanted: set[str]) -> bool:
    """Whether a statement can change what wanted code does. A function, class or import can once something
    names it. Any other statement may set state."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        # A decorator may register the function in a table that wanted code reads.
        return node.name in wanted or bool(node.decorator_list and _registers(node.decorator_list))
    if isinstance(node, ast.Import | ast.ImportFrom):
        return any(a.name == "*" or (a.asname or a.name.partition(".")[0]) in wanted for a in node.names)
    if isinstance(node, ast.Assign) and all(isinstance(target, ast.Name) for target in node.targets):
        return bool(wanted & set(_names_in(node.targets))) or _may_set_state(node.value)
    return True


def _registers(decorators: list[ast.expr]) -> bool:
    return not all("cache" in ast.unparse(d) or "dataclass" in ast.unparse(d) for d in decorators)


def _may_set_state(value: ast.expr) -> bool:
    calls = (ast.unparse(node.func) for node in ast.walk(value) if isinstance(node, ast.Call))
    return any(call not in ("re.compile", "partial", "functools.partial") for call in calls)


def _names_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    return (name.id for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name))


def _imports(statement: ast.stmt, file: Path, root: Path) -> Iterator[tuple[Path, set[str] | None]]:
    """The files under `root` that a statement imports, each with the names taken from it."""
    installed = root.name in ("site-packages", "dist-packages")
    for node in ast.walk(statement):
        modules: list[tuple[str, set[str] | None]] = []
        base = root
        if isinstance(node, ast.Import):
            modules = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else root
            members = {alias.name for alias in node.names}
            modules = [(node.module or "__init__", None if "*" in members else members)]
            modules += [(".".join(filter(None, (node.module, member))), None) for member in sorted(members)]
        for module, taken in modules:
            found = _module_file(module, [str(base)])
            # Among installed packages, only the function's own is followed.
            if found and not (installed and found.relative_to(root).parts[0] != file.relative_to(root).parts[0]):
                yield found, taken


def _module_file(module: str, search: list[str]) -> Path | None:
    """A module's source, found without importing the packages above it."""
    spec = None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, search)) is None:
            return None
        search = list(spec.submodule_search_locations or ())
    return Path(spec.origin) if spec and spec.origin and isinstance(spec.loader, SourceFileLoader) else None


def _installed_file(module: str) -> Path | None:
    """The same for an editable install, which sys.path doesn't show."""
    top, _, rest = module.partition(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() else None
    if spec and rest:
        return _module_file(rest, list(spec.submodule_search_locations or ()))
    return Path(spec.origin) if spec and spec.origin and spec.origin.endswith(".py") else None
