"""Defines patches and features, and checks them against what the installed engine has.

A name such as "package.module:Class.method" is imported only when it is checked, so declaring a feature costs nothing.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Patch:
    """Describes how one function of the engine is wrapped, and why."""

    target: str
    # The parameters that the wrapper relies on, as in "async (self, prompt, ..., request_id)". Those before "..." must
    # come first and in this order, and those after it may be anywhere. Without "...", there must be no others.
    signature: str
    # Our function. It gets the engine's function, followed by the call's arguments.
    wrapper: str
    reason: str
    # Returns False on an engine that has mended the fault itself.
    is_needed: Callable[[], bool] = lambda: True

    def check(self) -> None:
        """Raises unless the target has the expected signature, and the wrapper can be imported."""
        function = inspect.unwrap(pkgutil.resolve_name(self.target))
        names = list(inspect.signature(function).parameters)
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        prefix, _, listed = self.signature.removesuffix(")").partition("(")
        first, takes_more, anywhere = (part.replace(",", " ").split() for part in listed.partition("..."))
        fits = (names[: len(first)] if takes_more else names) == first and set(anywhere) <= set(names)
        if not fits or is_async != bool(prefix):
            raise TypeError(f"it takes {'async ' * is_async}({', '.join(names)}), not {self.signature}")
        pkgutil.resolve_name(self.wrapper)

    def apply(self) -> None:
        original, wrapper = pkgutil.resolve_name(self.target), pkgutil.resolve_name(self.wrapper)
        module, _, path = self.target.partition(":")
        owner, _, name = path.rpartition(".")

        @functools.wraps(original)
        def patched(*arguments: Any, **options: Any) -> Any:
            return wrapper(original, *arguments, **options)

        holder = pkgutil.resolve_name(f"{module}:{owner}")
        is_static = isinstance(inspect.getattr_static(holder, name, None), staticmethod)
        setattr(holder, name, staticmethod(patched) if is_static else patched)


@dataclass(frozen=True)
class Feature:
    """Groups the patches that work only together. Either all of them are applied, or none."""

    name: str
    # The setting that switches it on.
    switch: str
    patches: tuple[Patch, ...] = ()
    # The other names of the engine's that its code relies on: for each class or module, its attributes.
    uses: tuple[tuple[str, str], ...] = ()
    # Raises if the engine differs in a way that names and signatures do not show.
    check: Callable[[], object] = lambda: None
    # The features that it builds on. They must be listed before it.
    needs: tuple[str, ...] = ()
    # A function of ours that runs once, before the patches are applied.
    set_up: str | None = None
    # Whether only the process that serves the API gets it. The others then need not import its targets.
    in_api_only: bool = False
    # Set for a guard: the models that must not start without it, as a family's name or one of `plugin_api`'s kinds.
    guards: str | None = None

    def needed_patches(self) -> list[Patch]:
        """Returns the patches that this engine needs. Raises MismatchError unless all of the feature fits it."""
        needed = [patch for patch in self.patches if _checked(f"its patch of {patch.target}", patch.is_needed)]
        if self.patches and not needed:
            return []
        for patch in needed:
            _checked(f"its patch of {patch.target}", patch.check)
        for owner, names in self.uses:
            _checked(f"its use of {owner}", functools.partial(_check_attributes, owner, names.split()))
        _checked("it", self.check)
        return needed


class MismatchError(Exception):
    """Says which part of a feature does not fit the engine, as a clause that can follow "because"."""


def mentions(target: str, text: str) -> bool:
    """Returns whether the source of a module, class or function holds the text."""
    return text in inspect.getsource(pkgutil.resolve_name(target))


def _checked(subject: str, check: Callable[[], object]) -> object:
    try:
        return check()
    except Exception as error:  # importing the engine can raise anything
        raise MismatchError(f"{subject} does not fit this engine ({error!s:.300})") from error


def _check_attributes(target: str, names: list[str]) -> None:
    """Raises unless the owner has each name, be it on the class or set on its instances by one of its methods."""
    owner = pkgutil.resolve_name(target)
    known = set(dir(owner))
    for base in getattr(owner, "__mro__", ()):
        known.update(inspect.get_annotations(base))
        for method in filter(inspect.isfunction, vars(base).values()):
            known.update(inspect.unwrap(method).__code__.co_names)
    if missing := [name for name in names if name not in known]:
        raise AttributeError(f"it has no {', '.join(missing)}")
