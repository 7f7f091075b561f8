"""Replacing other libraries' functions, whatever the import order, and putting them back."""

import functools
import logging
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from otel_agent.base.guard import guard, warn_once

log = logging.getLogger("otel_agent.capture")

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]

_wanted: dict[str, dict[str, tuple[Wrap, bool]]] = {}
_watched: set[str] = set()
_applied: dict[tuple[object, str], tuple[Function, Function]] = {}


def patch(module: str, target: str, wrap: Wrap, *, optional: bool = False) -> None:
    """Replace `target` (`Class.method` or `function`) with `wrap(original)`, now or when `module` is imported.

    `optional` is for a target that only some versions have.
    """
    _wanted.setdefault(module, {})[target] = (wrap, optional)
    if module in sys.modules:
        _apply(module, sys.modules[module])
    elif module not in _watched:
        _watched.add(module)
        log.info("skipped %s for now: it is not imported", module)
        wrapt.register_post_import_hook(functools.partial(_apply, module), module)


def wanted(package: str) -> list[tuple[str, str, bool]]:
    """The module and the target of each patch in this package, and whether it is optional."""
    modules = [module for module in _wanted if module.partition(".")[0] == package]
    return [(module, target, optional) for module in modules for target, (_, optional) in _wanted[module].items()]


def is_applied(module: str, target: str) -> bool:
    return _place(sys.modules[module], target) in _applied


def _place(module: ModuleType, target: str) -> tuple[object, str]:
    class_name, _, name = target.rpartition(".")
    return getattr(module, class_name, None) if class_name else module, name


def unpatch_all() -> None:
    _wanted.clear()
    for (owner, name), (original, wrapper) in list(_applied.items()):
        # If somebody has wrapped our wrapper, it stays. With recording off it only calls through.
        if vars(owner).get(name) is wrapper:
            setattr(owner, name, original)
            del _applied[owner, name]


def _apply(module_name: str, module: ModuleType) -> None:
    with guard:
        _watched.discard(module_name)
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
                    warn_once(f"{reason}, so its calls are not recorded; upgrade otel-agent")
                continue
            wrapper = functools.wraps(original)(wrap(original))
            _applied[owner, name] = (original, wrapper)
            setattr(owner, name, wrapper)
            log.info("hooked %s.%s", module_name, target)
