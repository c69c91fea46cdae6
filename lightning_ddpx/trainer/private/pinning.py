"""A pin says one thing that we count on in Lightning, and can tell whether it holds without running any of it.

A path starts with `pytorch` or `fabric`, and is followed through attributes, as our code follows it.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lightning_ddpx.trainer.private.versions import Version

Roots = Mapping[str, Any]  # the package that each first word of a path stands for
MISSING: Any = object()


def follow(start: Any, path: str) -> Any:
    """`MISSING` unless it is there."""
    return functools.reduce(lambda owner, name: getattr(owner, name, MISSING), path.split("."), start)


@dataclass(frozen=True)
class Name:
    """It exists: in a module or a class, or on the instances of a class."""

    path: str
    since: Version = field(default=(), kw_only=True)
    before: Version = field(default=(sys.maxsize,), kw_only=True)

    def fault(self, roots: Roots) -> str | None:
        return _missing(roots, self.path)


@dataclass(frozen=True)
class Imported(Name):
    """We import it, so its module need not be loaded yet."""

    def fault(self, roots: Roots) -> str | None:
        with contextlib.suppress(ImportError):
            importlib.import_module(_shown(roots, self.path.rpartition(".")[0]))
        return super().fault(roots)


@dataclass(frozen=True)
class Called(Name):
    """We call it. It may have gained parameters that have defaults, and with None it may have any."""

    parameters: str | None = ""

    def fault(self, roots: Roots) -> str | None:
        if (fault := _missing(roots, self.path)) or self.parameters is None:
            return fault
        if not callable(function := _find(roots, self.path)):
            return f"{_shown(roots, self.path)} cannot be called"
        have = [one for one in inspect.signature(function).parameters.values() if one.name != "self"]
        names, want = [_written(one) for one in have], self.parameters.split()
        if names[: len(want)] != want or not all(map(self.may_be_added, have[len(want) :])):
            return f"{_shown(roots, self.path)} takes ({', '.join(names)}), not ({', '.join(want)})"
        return None

    def may_be_added(self, parameter: inspect.Parameter) -> bool:
        return parameter.default is not parameter.empty or _written(parameter).startswith("*")


@dataclass(frozen=True)
class Hook(Called):
    """We override or replace it, so Lightning must call it, and pass nothing new.

    `caller` is the module or class that does, by default the method's own. `call` is how, with {} for its name.
    """

    caller: str | None = None
    call: str = "self.{}("

    def fault(self, roots: Roots) -> str | None:
        owner, _, name = self.path.rpartition(".")
        caller = self.caller or owner
        if fault := super().fault(roots) or _missing(roots, caller):
            return fault
        if not _has_code(_find(roots, caller), self.call.format(name)):
            return f"{_shown(roots, self.path)} is no longer called by {_shown(roots, caller)}"
        return None

    def may_be_added(self, parameter: inspect.Parameter) -> bool:
        return False


@dataclass(frozen=True)
class Code(Name):
    """The source of this module or class has `text`, as `ast.unparse` writes it."""

    text: str = ""

    def fault(self, roots: Roots) -> str | None:
        if fault := _missing(roots, self.path):
            return fault
        has_it = _has_code(_find(roots, self.path), self.text)
        return None if has_it else f"{_shown(roots, self.path)} no longer has `{self.text}`"


def names(owner: str, members: str, kind: type[Name] = Name) -> list[Name]:
    return [kind(f"{owner}.{member}") for member in members.split()]


def _find(roots: Roots, path: str) -> Any:
    root, _, rest = path.partition(".")
    return follow(roots[root], rest) if rest else roots[root]


def _shown(roots: Roots, path: str) -> str:
    root, dot, rest = path.partition(".")
    return (root if roots[root] is MISSING else roots[root].__name__) + dot + rest


def _missing(roots: Roots, path: str) -> str | None:
    """It names the first part that is missing, so that a lost class is one fault."""
    if _find(roots, path) is not MISSING:
        return None
    parent, _, name = path.rpartition(".")
    if parent and (fault := _missing(roots, parent)):
        return fault
    return None if parent and _has_field(_find(roots, parent), name) else f"{_shown(roots, path)} is missing"


def _has_field(owner: Any, name: str) -> bool:
    """Whether it is a class whose methods assign that attribute, or whose body declares it."""
    source = _source(owner) if issubclass(type(owner), type) else ""
    return re.search(rf"\bself\.{name}(:[^=\n]+)? = |^    {name}: ", source, re.MULTILINE) is not None


def _written(parameter: inspect.Parameter) -> str:
    forms = {"VAR_POSITIONAL": "*{}", "VAR_KEYWORD": "**{}", "KEYWORD_ONLY": "{}="}
    return forms.get(parameter.kind.name, "{}").format(parameter.name)


def _has_code(owner: Any, text: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(text)}", _source(owner)) is not None


@functools.cache
def _source(owner: Any) -> str:
    """Without comments and docstrings. A class's includes those of its bases from the same package."""
    if inspect.ismodule(owner):
        return ast.unparse(_tree(owner))
    home = owner.__module__.partition(".")[0]
    bases = [base for base in inspect.getmro(owner) if base.__module__.partition(".")[0] == home]
    return "\n".join(
        ast.unparse(node)
        for base in bases
        for node in _tree(sys.modules[base.__module__]).body
        if isinstance(node, ast.ClassDef) and node.name == base.__name__
    )


@functools.cache
def _tree(module: Any) -> ast.Module:
    tree = ast.parse(inspect.getsource(module))
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node, clean=False):
            node.body[0] = ast.Pass()
    return tree
