"""Parses and applies the rule in a smoke entry's `validate` key."""

import json
import re
from dataclasses import dataclass

from omni_sm_serve.errors import quoted
from omni_sm_serve.suite.results import Check

_SIZE = re.compile(r"binary_size_gt\s*:\s*(\d+)")
_FIELD = re.compile(r"json_field\s*:\s*((?:[\w-]+|\[\d+\])(?:\.[\w-]+|\[\d+\])*)")
_STEP = re.compile(r"\[(\d+)\]|([\w-]+)")


@dataclass(frozen=True)
class LargerThan:
    """Requires a reply of more than `size` bytes."""

    size: int

    def __str__(self) -> str:
        return f"binary_size_gt:{self.size}"

    def check(self, body: bytes) -> Check:
        return Check("bytes", len(body), f"> {self.size}", len(body) > self.size)


@dataclass(frozen=True)
class HasField:
    """Requires a JSON reply with a value at `path` that is not empty."""

    path: str

    def __str__(self) -> str:
        return f"json_field:{self.path}"

    def check(self, body: bytes) -> Check:
        found = self._look_in(body)
        return Check(self.path, found, "present", found == "present")

    def _look_in(self, body: bytes) -> str:
        try:
            value = json.loads(body)
        except ValueError:
            return "not JSON"
        for index, key in _STEP.findall(self.path):
            if not isinstance(value, dict | list):  # a string would take an index too
                return "missing"
            try:
                value = value[key or int(index)]
            except (LookupError, TypeError):
                return "missing"
        return "empty" if value in (None, "", [], {}) else "present"


Rule = LargerThan | HasField


def parse_rule(text: object) -> Rule:
    if size := _SIZE.fullmatch(str(text).strip()):
        return LargerThan(int(size[1]))
    if field := _FIELD.fullmatch(str(text).strip()):
        return HasField(field[1])
    raise ValueError(f"expected binary_size_gt:BYTES or json_field:PATH, as in data[0].b64_json, not {quoted(text)}")
