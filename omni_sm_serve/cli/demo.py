from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Modality(StrEnum):
    image = "image"
    video = "video"
    speech = "speech"
    audio = "audio"
    tts = "tts"


def demo(
    modality: Annotated[Modality, typer.Argument(help="What to generate.")] = Modality.image,
    model: Annotated[str | None, typer.Option(help="A real model, by path or hub id, instead of the tiny one.")] = None,
    out: Annotated[Path, typer.Option(help="Where the results and the server's log go.")] = Path("demo-output"),
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="By default, a free one.")] = None,
    stay: Annotated[bool, typer.Option("--stay", help="Then serve a playground, until Ctrl-C.")] = False,
) -> None:
    """Serve a tiny model on the CPU, call it through /invocations and save what comes back."""
    from omni_sm_serve.cli._demo import run_demo

    run_demo(modality.value, model=model, out=out, port=port, stay=stay)
