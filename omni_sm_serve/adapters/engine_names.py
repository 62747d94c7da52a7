"""Layers that the engine's own loader would leave out without a word, because it has another name for them."""

import re
from collections.abc import Collection

from omni_sm_serve.adapters.files import CONFIG

# Layers that the engine renames but for their last word, which is all that 0.28 checks. It would load an adapter for
# them and leave them out. With each, all the renames of its models: Wan and Helios, then SDXL.
_RENAMED = {
    re.compile(r"\.ffn\.net\.0\.proj$"): {"ffn.net.0": "ffn.net_0", "ffn.net.2": "ffn.net_2", "to_out.0": "to_out"},
    re.compile(r"\.attentions\..+\.ff\.net\.0\.proj$"): {"ff.net.0": "ff.geglu", "ff.net.2": "ff.out_proj"},
}


def check_names(adapted: Collection[str]) -> None:
    for pattern, renames in _RENAMED.items():
        if name := next(filter(pattern.search, adapted), None):
            changes = ", ".join(f"{former} to {own}" for former, own in renames.items())
            raise ValueError(
                f"the engine has another name for {name}, and would leave it out; "
                f"in the tensors' names and in {CONFIG}, change {changes}"
            )


def former_name(layer: str) -> str:
    """What diffusers calls a layer that has been given the engine's name."""
    for renames in _RENAMED.values():
        for former, own in renames.items():
            if layer.endswith((f".{own}", f".{own}.proj")):
                return former.join(layer.rsplit(own, 1))
    return layer
