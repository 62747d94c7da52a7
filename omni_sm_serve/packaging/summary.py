"""Describes an artifact to its maker: what was left out, and how to deploy it."""

import shlex
from collections.abc import Iterator, Sequence

from rich.filesize import decimal

from omni_sm_serve import models
from omni_sm_serve.packaging.artifact import Artifact

_MOST_NAMED = 6


def amount(artifact: Artifact, paths: Sequence[str]) -> str:
    files = artifact.source.files | artifact.files
    return f"{len(paths)} file{'s' * (len(paths) != 1)} ({decimal(sum(files[path].size for path in paths))})"


def some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def omissions(artifact: Artifact) -> Iterator[str]:
    for reason in dict.fromkeys(artifact.left_out.values()):
        paths = [path for path, why in artifact.left_out.items() if why == reason]
        yield f"Left out {amount(artifact, paths)}, {reason}: {some(paths)}"


def deploy_command(artifact: Artifact, uri: str, region: str | None, *, has_adapters: bool) -> str:
    """Returns the command, with the model's name, which /opt/ml/model hides and a distilled model's defaults need."""
    name = artifact.source.name
    short_name = next((short for short, it in models.presets().items() if it.hub_id.lower() == name.lower()), None)
    words = ["--model", short_name] if short_name and artifact.model else ["--instance-type", "TYPE"]
    words += ["--model-data", uri]
    words += ["--env", f"SM_VLLM_SERVED_MODEL_NAME={name}"] if artifact.model else ["--model", "HUB_ID"]
    words += ["--env", "SM_VLLM_ENABLE_LORA=true"] * has_adapters + (["--region", region] if region else [])
    return f'omni-sm-serve deploy NAME --image "$IMAGE" --role "$ROLE" {shlex.join(words)}'
