"""Runs `omni-sm-serve demo`: it serves a model, calls it, and saves the result."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from omni_sm_serve import models, tiny
from omni_sm_serve.aws import Client, Result
from omni_sm_serve.cli.demo_examples import SMALL, Example, example_for
from omni_sm_serve.engine.gpus import has_gpu
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.errors import InvocationError, OmniError, install_hint
from omni_sm_serve.progress import ProgressReporter, reporting
from omni_sm_serve.proxy.app import Proxy, Upstream, new_key
from omni_sm_serve.proxy.server import serving
from omni_sm_serve.serve.child import LaunchedServer

_console = Console(highlight=False, markup=False, soft_wrap=True)


def run_demo(
    modality: str | None, *, model: str | None, out: Path, port: int | None, playground_port: int | None
) -> None:
    """Runs the demo. With a `playground_port`, which may be 0 for any, it then stays until Ctrl-C."""
    if engine_version() is None:
        raise OmniError(f"The demo needs vLLM-Omni. {install_hint('engine')}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped either way
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OmniError(f"--out {out} cannot be used: {error.strerror}.") from None
    name = modality or models.kind_of([Path(model).name, model] if model else []) or "image"
    kind = tiny.RECIPES[name].kind if name in tiny.RECIPES else name
    settings = _real_model(model) if model else _tiny_model(name, out.resolve())
    _console.print("$", *(f"{key}={shlex.quote(value)}" for key, value in settings.items()), "omni-sm-serve serve")
    with LaunchedServer(settings, out / "serve.log", port=port) as server, contextlib.ExitStack() as stack:
        proxy = Proxy(Client(server.url), Upstream(server.url), new_key())
        # It listens now, so that a port that is taken shows before the long wait.
        playground = None if playground_port is None else stack.enter_context(serving(proxy, playground_port))
        with _section(f"Starting the engine (a minute or two; its log is {server.log})") as report:
            server.wait_until_ready(on_phase=report)
        _call(server.url, kind, out / name)
        if not model:
            _console.print("\nThe tiny model has random weights, so the results are noise. --model takes a real one.")
        if playground:
            _stay(server, proxy.playground_at(playground))


def _stay(server: LaunchedServer, playground: str) -> None:
    with contextlib.suppress(KeyboardInterrupt):
        _console.print(f"Playground: {playground}")
        _console.print(f"Still serving at {server.url}. Ctrl-C stops it.")
        server.process.wait()
        raise OmniError(f"The server stopped. {server.last_message()}")


def _real_model(model: str) -> dict[str, str]:
    preset = None if os.path.isdir(model) else models.preset_for_short_name(model)
    settings = {"SM_VLLM_MODEL": preset.hub_id, **preset.settings} if preset else {"SM_VLLM_MODEL": model}
    if os.path.isdir(os.path.join(model, "adapters")):
        settings["SM_VLLM_ENABLE_LORA"] = "true"
    if os.path.isfile(deploy_file := os.path.join(model, "deploy.yaml")):
        settings["SM_VLLM_DEPLOY_CONFIG"] = deploy_file
    if not has_gpu():
        _console.print("There is no GPU here, so the model runs on the CPU. A trained one can take many minutes.")
        settings["OMNI_SM_CPU"] = "true"
    return {name: value for name, value in settings.items() if name == "SM_VLLM_MODEL" or name not in os.environ}


def _tiny_model(modality: str, out: Path) -> dict[str, str]:
    with _section(f"Building a tiny {modality} model with random weights"):
        # The build runs in a child process, so that torch's memory is freed afterwards.
        command = [sys.executable, "-m", tiny.__name__, str(out / "models"), modality]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise OmniError(f"The tiny model could not be built:\n{built.stderr[-2000:]}")
    settings, recipe = {**tiny.environment(out / "models" / modality), "HF_HUB_OFFLINE": "1"}, tiny.RECIPES[modality]
    if recipe.kind in SMALL:
        settings["SM_VLLM_DEFAULT_SAMPLING_PARAMS"] = json.dumps({recipe.diffusion_stage: SMALL[recipe.kind]})
    return settings


def _call(url: str, kind: str, file: Path) -> None:
    """Makes the example's request, and again with an adapter if the model has one."""
    with httpx.Client(base_url=url, trust_env=False, timeout=None) as client:
        adapters = [card["id"] for card in client.get("/v1/models").json()["data"] if card.get("parent")]
        voices = client.get("/v1/audio/voices").json().get("voices", []) if kind == "speech" else []
    example = example_for(kind, voices, file.parent)
    with _section(f"Calling {example.route}"):
        body = _invoke(url, example, file)
    for name in adapters[:1]:
        with _section(f"Calling it again with the adapter {name}"):
            _invoke(url, Example(example.route, [body | {"lora": name}]), file.with_name(f"{file.name}-{name}"))


def _invoke(url: str, example: Example, file: Path) -> dict[str, Any]:
    """Sends the bodies in turn until the model accepts one, and returns that one."""
    refusals = []
    for body in example.bodies:
        try:
            result = Client(url).invoke(example.route, body)
        except InvocationError as error:
            if error.status != 400:
                raise
            refusals.append(error)
        else:
            _show(["omni-sm-serve", "invoke", url, example.route, *map(_argument, body.items())], result, file)
            return body
    raise OmniError(f"{refusals[0]} If the model is of another kind, name that, as in: demo tts --model MODEL")


def _argument(field: tuple[str, Any]) -> str:
    name, value = field
    if isinstance(value, Path):
        return f"{name}=@{value}"
    return f"{name}={value}" if isinstance(value, str) else f"{name}:={json.dumps(value)}"


def _show(command: list[str], result: Result, file: Path) -> None:
    _console.print("$", shlex.join(command))
    if result.text:
        _console.print(repr(result.text))
    for saved in result.save(file):
        _console.print(f"Saved {saved} ({saved.stat().st_size:,} bytes)")


@contextlib.contextmanager
def _section(title: str) -> Iterator[ProgressReporter]:
    _console.print(f"\n{title}", style="bold")
    with reporting(_console, lambda phase, seconds: f"  {phase}, {seconds:.0f} s") as report:
        yield report
    _console.print(f"Done in {report.seconds:.1f} s", style="dim")
