"""Converts an entry's `extra_args`, which are the engine's flags, to the variables that `serve` takes."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from omni_sm_serve.errors import quoted

_FLAG = re.compile(r"--([a-z][\w-]*)(?:=(.*))?", re.ASCII | re.DOTALL)
_LIKE_A_FLAG = re.compile(r"-[^\d.]")  # but not a negative number


def parse_flags(text: str) -> dict[str, list[str]]:
    """Returns each flag's values, keyed by the name of its variable."""
    if "\0" in text:
        raise ValueError("a flag cannot hold a NUL character")
    flags: dict[str, list[str]] = {}
    values: list[str] | None = None
    for word in shlex.split(text):
        if flag := _FLAG.fullmatch(word):
            values = flags.setdefault("SM_VLLM_" + flag[1].upper().replace("-", "_"), [])
            values += [] if flag[2] is None else [flag[2]]
        elif values is None or _LIKE_A_FLAG.match(word):
            raise ValueError(f"expected a long flag with no dot, such as --tensor-parallel-size, not {quoted(word)}")
        else:
            values.append(word)
    return flags


def variables(flags: Mapping[str, Sequence[str]], model: Path) -> dict[str, str]:
    settings = {"OMNI_SM_MODEL_DIR": str(model), "SM_VLLM_MODEL": str(model)}
    for name, written in flags.items():
        values = [value.replace("$MODEL_DIR", str(model)) for value in written] or ["true"]
        settings[name] = values[0] if len(values) == 1 else json.dumps(values)
    return settings
