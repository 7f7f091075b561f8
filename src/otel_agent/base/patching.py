"""Replacing other libraries' functions, whatever the import order, and putting them back."""

import functools
import inspect
import sys
from collections.abc import Callable, Collection
from types import ModuleType
from typing import Any, NamedTuple

from otel_agent.base.guard import guard, logger, warn_once
from otel_agent.base.import_hooks import after_import

log = logger("capture")

Function = Callable[..., Any]
Wrap = Callable[[Function], Function]


class _Patch(NamedTuple):
    """A replacement that was asked for, whether or not its module is imported yet."""

    wrap: Wrap
    optional: bool


class _Location(NamedTuple):
    """Where a patched function lives: its module or class, and its attribute's name."""

    owner: object
    name: str


class _Replacement(NamedTuple):
    """A function, and the wrapper that has taken its place."""

    original: Function | None  # None if its class had only inherited it
    wrapper: Function


def _do_nothing() -> None:
    pass


_wanted: dict[str, dict[str, _Patch]] = {}  # by module, then by target
_applied: dict[_Location, _Replacement] = {}

# For each module, a required target that its installed version lacks
missing: dict[str, str] = {}
# Called after the import of such a module. It may raise a Refusal, which fails the import.
on_missing: Callable[[], None] = _do_nothing


class Arguments(NamedTuple):
    """The arguments that a wrapped function was called with."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def self(self) -> Any:
        """The object that a wrapped method was called on."""
        return self.positional[0]

    def get(self, position: int, name: str) -> Any:
        """Return an argument, whether it was passed by position or by name, or else None."""
        if position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name)

    def replacing(self, position: int, name: str, value: object) -> "Arguments":
        """Return a copy in which one argument has a new value."""
        if position < len(self.positional):
            positional = list(self.positional)
            positional[position] = value
            return Arguments(tuple(positional), self.keywords)
        return Arguments(self.positional, self.keywords | {name: value})

    def passed_to(self, function: Function) -> Any:
        """Call the function with these arguments, and return its result."""
        return function(*self.positional, **self.keywords)


def patch(module: str, target: str, wrap: Wrap, *, optional: bool = False) -> None:
    """Replace `target` with `wrap(original)`, now or when `module` is imported.

    `target` is `Class.method` or `function`. A wrapper must pass on whatever arguments it gets.
    A target is `optional` if calls are still recorded without it.
    """
    _wanted.setdefault(module, {})[target] = _Patch(wrap, optional)
    if module in sys.modules:
        _apply_all(module, sys.modules[module])
    elif len(_wanted[module]) == 1:  # the module's first patch installs the hook for them all
        log.info("skipped %s for now: it is not imported", module)
        after_import(module, _import_hook(module))


def patch_subclasses(module: str, base: str, methods: Collection[str], wrap: Wrap) -> None:
    """Replace these methods in each class that derives from `base`, whenever it is defined.

    This is for a method that every subclass implements for itself.
    """

    def patch_class(subclass: type) -> None:
        for name in methods:
            original = vars(subclass).get(name)
            location = _Location(subclass, name)
            if inspect.isfunction(original) and location not in _applied:
                wrapper = functools.wraps(original)(wrap(original))
                _applied[location] = _Replacement(original, wrapper)
                setattr(subclass, name, wrapper)

    def wrap_init_subclass(original: Any) -> Any:
        base_class = original.__self__
        own = vars(base_class).get("__init_subclass__")

        def init_subclass(subclass: type, /, **options: Any) -> None:
            if own:
                own.__func__(subclass, **options)
            else:
                super(base_class, subclass).__init_subclass__(**options)
            if module in _wanted:
                with guard:
                    patch_class(subclass)

        classes = [base_class]
        for known_class in classes:
            patch_class(known_class)
            classes += type.__subclasses__(known_class)
        return classmethod(init_subclass)

    patch(module, f"{base}.__init_subclass__", wrap_init_subclass, optional=True)


def wanted(package: str) -> list[tuple[str, str, bool]]:
    """List the patches in a package: each one's module, its target, and whether it is optional."""
    found = []
    for module, patches in list(_wanted.items()):
        if module.partition(".")[0] != package:
            continue
        for target, wanted_patch in patches.items():
            found.append((module, target, wanted_patch.optional))
    return found


def is_applied(module: str, target: str) -> bool:
    """Return whether the target, in a module that is imported, has been replaced."""
    return _locate(sys.modules[module], target) in _applied


def unpatch_all() -> None:
    """Put the original functions back, and forget the patches that wait for an import."""
    _wanted.clear()
    missing.clear()
    for location, replacement in list(_applied.items()):
        # If somebody has wrapped our wrapper, it stays. With recording off it only calls through.
        if vars(location.owner).get(location.name) is replacement.wrapper:
            if replacement.original is None:
                delattr(location.owner, location.name)
            else:
                setattr(location.owner, location.name, replacement.original)
            del _applied[location]


def _locate(module: ModuleType, target: str) -> _Location:
    """Find a target in its module. The owner is None if the module lacks the target's class."""
    class_name, _, name = target.rpartition(".")
    if class_name:
        return _Location(getattr(module, class_name, None), name)
    return _Location(module, name)


@functools.cache
def _import_hook(module_name: str) -> Callable[[ModuleType], None]:
    """Return the hook that patches a module. It is cached, so that it is registered only once."""

    def hook(module: ModuleType) -> None:
        _apply_all(module_name, module)
        if module_name in missing:
            on_missing()

    return hook


def _apply_all(module_name: str, module: ModuleType) -> None:
    """Apply each of a module's patches that is not applied yet."""
    with guard:
        for target, wanted_patch in list(_wanted.get(module_name, {}).items()):
            location = _locate(module, target)
            if location in _applied:
                continue
            original = getattr(location.owner, location.name, None)
            if original is None:
                _report_missing(module_name, target, optional=wanted_patch.optional)
                continue
            wrapper = wanted_patch.wrap(original)
            if not isinstance(wrapper, classmethod):
                functools.update_wrapper(wrapper, original)
            if location.owner is module:
                wrapper.__module__ = module_name  # pickle finds a function by this name
            _applied[location] = _Replacement(vars(location.owner).get(location.name), wrapper)
            setattr(location.owner, location.name, wrapper)
            log.info("hooked %s.%s", module_name, target)


def _report_missing(module_name: str, target: str, *, optional: bool) -> None:
    """Log that a module lacks a target. If the target is required, warn and remember it."""
    reason = f"skipped {module_name}: this version has no {target}"
    if optional:
        log.info(reason)
        return
    missing[module_name] = target
    warn_once(f"{reason}, so its calls are not recorded; upgrade otel-agent")
