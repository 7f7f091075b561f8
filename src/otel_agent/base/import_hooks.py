"""Calling a function after a module is imported.

wrapt can do this, but importing it imports asyncio and ssl. At start-up that would cost every Python process, and
would come before gevent's patching, which must be first.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]

_hooks: dict[str, dict[Hook, None]] = {}
_being_found: set[str] = set()


def after_import(name: str, hook: Hook) -> None:
    """Call it now if the module is there, and at each later import. If it raises, so does the import."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _hooks.setdefault(name, {})[hook] = None
    if module := sys.modules.get(name):
        hook(module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _hooks or name in _being_found:
            return None
        _being_found.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _being_found.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, name: str, spec: ModuleSpec) -> None:
        self._name, self._spec = name, spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._spec.loader = self._real
        self._real.exec_module(module)
        for hook in list(_hooks[self._name]):
            hook(module)
