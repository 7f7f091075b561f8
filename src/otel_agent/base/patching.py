"""Replacing other libraries' functions, whatever the import order, and putting them back."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from otel_agent.base.guard import guard, logger, warn_once
from otel_agent.base.import_hooks import after_import

log = logger("capture")

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_wanted: dict[str, dict[str, tuple[Wrap, bool]]] = {}
_applied: dict[tuple[object, str], tuple[Function, Function]] = {}
missing: dict[str, str] = {}  # by module, a target that is not optional and is not there
on_missing: Callable[[], None] = lambda: None  # noqa: E731  It may raise a Refusal, which fails the module's import.


class Arguments(NamedTuple):
    """What a wrapped function was called with."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def self(self) -> Any:
        return self.positional[0]

    def get(self, position: int, name: str) -> Any:
        return (
            self.positional[position]
            if len(self.positional) > position
            else self.keywords.get(name)
        )

    def replacing(self, position: int, name: str, value: object) -> "Arguments":
        args = self.positional
        if len(args) > position:
            return Arguments((*args[:position], value, *args[position + 1 :]), self.keywords)
        return Arguments(args, self.keywords | {name: value})

    def passed_to(self, function: Function) -> Any:
        return function(*self.positional, **self.keywords)


def patch(module: str, target: str, wrap: Wrap, *, optional: bool = False) -> None:
    """Replace `target` (`Class.method` or `function`) with `wrap(original)`, now or when `module` is imported.

    A wrapper must pass on whatever arguments it gets. Without an `optional` target, calls are still recorded.
    """
    _wanted.setdefault(module, {})[target] = (wrap, optional)
    if module in sys.modules:
        _apply(module, sys.modules[module])
    elif len(_wanted[module]) == 1:
        log.info("skipped %s for now: it is not imported", module)
        after_import(module, _on_import(module))


def wanted(package: str) -> list[tuple[str, str, bool]]:
    """The module and the target of each patch in this package, and whether it is optional."""
    modules = [module for module in _wanted if module.partition(".")[0] == package]
    return [
        (module, target, optional)
        for module in modules
        for target, (_, optional) in _wanted[module].items()
    ]


def is_applied(module: str, target: str) -> bool:
    return _place(sys.modules[module], target) in _applied


def _place(module: ModuleType, target: str) -> tuple[object, str]:
    class_name, _, name = target.rpartition(".")
    return getattr(module, class_name, None) if class_name else module, name


def unpatch_all() -> None:
    _wanted.clear()
    missing.clear()
    for (owner, name), (original, wrapper) in list(_applied.items()):
        # If somebody has wrapped our wrapper, it stays. With recording off it only calls through.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)
            del _applied[owner, name]


@functools.cache
def _on_import(name: str) -> Callable[[ModuleType], None]:
    def hook(module: ModuleType) -> None:
        _apply(name, module)
        if name in missing:
            on_missing()

    return hook


def _apply(module_name: str, module: ModuleType) -> None:
    with guard:
        for target, (wrap, optional) in list(_wanted.get(module_name, {}).items()):
            owner, name = _place(module, target)
            if (owner, name) in _applied:
                continue
            original = getattr(owner, name, None)
            if original is None:
                reason = f"skipped {module_name}: this version has no {target}"
                if optional:
                    log.info(reason)
                else:
                    missing[module_name] = target
                    warn_once(f"{reason}, so its calls are not recorded; upgrade otel-agent")
                continue
            wrapper = functools.wraps(original)(wrap(original))
            if owner is module:  # pickle finds a function by this name
                wrapper.__module__ = module_name
            _applied[owner, name] = (original, wrapper)
            setattr(owner, name, wrapper)
            log.info("hooked %s.%s", module_name, target)
