"""Calling a function after a module is imported.

wrapt can do this, but importing it imports asyncio and ssl. At start-up that would slow down every
Python process. It would also come before gevent's patching, which must be first.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Hook = Callable[[ModuleType], object]

# The hooks for each module's name. The inner dict is an ordered set.
_hooks: dict[str, dict[Hook, None]] = {}
_being_found: set[str] = set()


def after_import(name: str, hook: Hook) -> None:
    """Call the hook after each import of the module, and now if it is already imported.

    If the hook raises, so does the import.
    """
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _hooks.setdefault(name, {})[hook] = None
    module = sys.modules.get(name)
    if module:
        hook(module)


class _Finder:
    """Lets the other finders find a hooked module, and then wraps its loader."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in _hooks or name in _being_found:
            return None
        _being_found.add(name)  # `find_spec` below asks this finder again
        try:
            spec = importlib.util.find_spec(name)
        finally:
            _being_found.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec)  # type: ignore[assignment]
        return spec


class _Loader:
    """Runs a module with its real loader, and then calls the module's hooks."""

    def __init__(self, name: str, spec: ModuleSpec) -> None:
        self._name = name
        self._spec = spec
        self._real: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        # `self._real` would recurse in an instance that has no attributes yet, such as a copy.
        return getattr(object.__getattribute__(self, "_real"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:  # type: ignore[comparison-overlap]
            module.__loader__ = self._real
            self._spec.loader = self._real
        self._real.exec_module(module)
        for hook in list(_hooks[self._name]):
            hook(module)
