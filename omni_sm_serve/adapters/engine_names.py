"""Detects the layers that the engine's own loader would silently skip, because it has another name for them."""

import re
from collections.abc import Collection

from omni_sm_serve.adapters.files import CONFIG
from omni_sm_serve.models import families

# The engine's names for these end in the same word, which is all that 0.28 checks. So it would accept the adapter.
_RENAMED = {re.compile(sign): renames for family in families() for sign, renames in family.renamed_layers.items()}


def check_names(adapted: Collection[str]) -> None:
    """Raises if one of the layers has another name in the engine, and says how to rename it."""
    for pattern, renames in _RENAMED.items():
        if name := next(filter(pattern.search, adapted), None):
            changes = ", ".join(f"{former} to {own}" for former, own in renames.items())
            raise ValueError(
                f"the engine has another name for {name}, and would leave it out; "
                f"in the tensors' names and in {CONFIG}, change {changes}"
            )


def former_name(layer: str) -> str:
    """Returns diffusers' name for a layer that has been given the engine's name."""
    for renames in _RENAMED.values():
        for former, own in renames.items():
            if layer.endswith((f".{own}", f".{own}.proj")):
                return former.join(layer.rsplit(own, 1))
    return layer
