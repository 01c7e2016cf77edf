"""Errors that a user can act on."""

import importlib
from collections.abc import Iterable
from types import ModuleType


class InputError(ValueError):
    """A mistake in what the user supplied. Commands show it without a traceback."""


class MissingExtraError(ImportError):
    """An optional dependency is not installed. Commands show it without a traceback."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a module that belongs to an optional extra."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"This needs {error.name}, from the '{extra}' extra. "
            f'In the dipy_cmm source folder, run: pip install ".[{extra}]"'
        ) from error


def choose(what: str, name: str, valid: Iterable[str]) -> str:
    """Return the entry of `valid` that equals `name` in any letter case."""
    by_lower_case = {entry.lower(): entry for entry in valid}
    try:
        return by_lower_case[str(name).lower()]
    except KeyError:
        listed = ", ".join(by_lower_case.values())
        raise InputError(f"Unknown {what} {name!r}. Valid names: {listed}.") from None
