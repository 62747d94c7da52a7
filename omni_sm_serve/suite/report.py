"""Formats results and lists of entries, as tables and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from omni_sm_serve.suite.entries import Entry
from omni_sm_serve.suite.loader import GroupedEntry
from omni_sm_serve.suite.results import Check, EntryResult, Status

STYLES = {Status.PASSED: "green", Status.FAILED: "bold red", Status.SKIPPED: "yellow"}
_VERDICTS = {True: Text("ok", "green"), False: Text("MISS", "bold red"), None: Text()}


def counts(results: Sequence[EntryResult]) -> dict[str, int]:
    return {status.value: sum(result.status == status for result in results) for status in Status}


def as_json(results: Sequence[EntryResult]) -> dict[str, Any]:
    return {**counts(results), "entries": [asdict(result) for result in results]}


def listing(listed: Sequence[GroupedEntry[Entry]]) -> list[dict[str, str]]:
    return [
        {"name": item.entry.name, "group": item.group, "model": item.entry.model, **item.entry.summary()}
        for item in listed
    ]


def print_results(console: Console, results: Sequence[EntryResult]) -> None:
    table = _table("Entry", "Status", "Check", "Measured", "Required", "")
    for result in results:
        head = [Text(result.name), Text(result.status, STYLES[result.status])]
        for cells in [_cells(check) for check in result.checks] or [[]]:
            table.add_row(*head, *cells)
            head = [Text(), Text()]
    _print_whole(console, table)
    for result in results:
        for message in result.messages:
            console.print(Text.assemble((result.name, STYLES[result.status]), ": ", message), soft_wrap=True)
    console.print(", ".join(f"{count} {status}" for status, count in counts(results).items()), style="bold")


def print_list(console: Console, rows: Sequence[dict[str, str]]) -> None:
    table = _table(*map(str.capitalize, rows[0]))
    for row in rows:
        table.add_row(*map(Text, row.values()))
    _print_whole(console, table)


def _table(*headers: str) -> Table:
    return Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, pad_edge=False)


def _print_whole(console: Console, table: Table) -> None:
    """Prints a table. Off a terminal it does not wrap rows, so that a log can be searched."""
    if not console.is_terminal:
        console.width = 1000
    console.print(table)


def _cells(check: Check) -> list[Text]:
    value = "not measured" if check.measured is None else check.measured
    if isinstance(value, float):
        value = f"{value:.0f}" if value >= 1000 else f"{value:.4g}"
    return [Text(check.name), Text(str(value)), Text(check.required or ""), _VERDICTS[check.passed]]
