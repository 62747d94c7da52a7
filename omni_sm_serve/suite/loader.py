"""Loads a suite file, whose sections hold runner groups, which hold entries."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import yaml
from pydantic import ValidationError

from omni_sm_serve.errors import OmniError, quoted
from omni_sm_serve.suite.entries import BenchEntry, Entry, SmokeEntry, check_known

E = TypeVar("E", bound=Entry, covariant=True)

_TOP_KEYS = (SmokeEntry.section, BenchEntry.section, "s3_prefix")


@dataclass(frozen=True)
class GroupedEntry(Generic[E]):
    """Pairs an entry with the name of its runner group."""

    group: str
    entry: E


class _Loader(yaml.SafeLoader):
    """Refuses duplicate keys. PyYAML would keep the last, so a forgotten dash would silently lose an entry."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def load(path: Path, kind: type[E], only: Sequence[str] = ()) -> list[GroupedEntry[E]]:
    """Returns the entries of one section, in the file's order. Raises if there is none."""
    try:
        listed = list(_entries(_read(path), kind))
        if not listed:
            raise ValueError(f"there is no entry under {kind.section}")
        check_known("entry", only, dict.fromkeys(item.entry.name for item in listed))
    except ValueError as error:
        raise OmniError(f"{path}: {error}") from None
    return [item for item in listed if not only or item.entry.name in only]


def _read(path: Path) -> Any:
    try:
        data = path.read_bytes()
        return yaml.load(data, _Loader)
    except OSError as error:
        raise ValueError(error.strerror) from None
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""
        # Text copied from a web page often has no-break spaces, which look like plain ones.
        hint = ". The file has no-break spaces: use plain ones" if "\N{NO-BREAK SPACE}".encode() in data else ""
        raise ValueError(where + ", ".join(filter(None, [error.context, error.problem])) + hint) from None
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"the file cannot be decoded as UTF-8 or UTF-16 text ({error.reason} at position {error.position}). "
            "Save it as plain UTF-8"
        ) from None


def _entries(document: Any, kind: type[E]) -> Iterator[GroupedEntry[E]]:
    if not isinstance(document, dict):
        raise ValueError(f"expected a mapping with the key {kind.section}")
    check_known("top-level key", document, _TOP_KEYS)
    groups = document.get(kind.section) or {}
    if not isinstance(groups, dict):
        raise ValueError(f"{kind.section} must hold runner groups: a name of your choice, then its list of entries")
    for group, entries in groups.items():
        if not isinstance(entries, list | None):
            raise ValueError(f"{kind.section}: the group {quoted(group)} must be a list of entries")
        names = set()
        for number, written in enumerate(entries or [], 1):
            name = written.get("name") if isinstance(written, dict) else None
            where = f"{kind.section} entry {quoted(name) if name else number} in {group}"
            try:
                entry = kind.model_validate(written)
            except ValidationError as error:
                raise ValueError(f"{where}: {_explain(error)}") from None
            if entry.name in names:
                raise ValueError(f"{where}: name: an earlier entry of the group has the same name")
            names.add(entry.name)
            yield GroupedEntry(str(group), entry)


def _explain(error: ValidationError) -> str:
    """Describes only the first problem, as the others often follow from it."""
    problem = error.errors()[0]
    keys = [str(key) for key in problem["loc"] if key != "request"][:2]
    return ": ".join(
        [*keys, "missing" if problem["type"] == "missing" else problem["msg"].removeprefix("Value error, ")]
    )
