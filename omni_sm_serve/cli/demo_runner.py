"""Runs `omni-sm-serve demo`: it serves a model, calls it, and saves the result."""

import base64
import contextlib
import json
import shlex
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
from rich.console import Console

from omni_sm_serve import tiny
from omni_sm_serve.aws import Client
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.errors import OmniError, install_hint
from omni_sm_serve.progress import ProgressReporter, reporting
from omni_sm_serve.proxy.app import Proxy, Upstream, new_key
from omni_sm_serve.proxy.server import serving
from omni_sm_serve.serve.child import LaunchedServer

_HEADER = "X-Amzn-SageMaker-Custom-Attributes"
_console = Console(highlight=False, markup=False, soft_wrap=True)


@dataclass(frozen=True)
class _Example:
    route: str
    suffix: str
    body: dict[str, Any]
    # These fields are added for a tiny model. A real one keeps its own defaults.
    small: dict[str, Any]


_EXAMPLES = {
    "image": _Example(
        "/v1/images/generations",
        ".png",
        {"prompt": "a lighthouse at dusk", "seed": 42},
        {"size": "256x256", "num_inference_steps": 4},
    ),
    "video": _Example(
        "/v1/videos/sync",
        ".mp4",
        {"prompt": "waves on a beach", "num_frames": 17, "seed": 42},
        {"size": "128x128", "num_inference_steps": 2},
    ),
    "speech": _Example("/v1/audio/speech", ".wav", {"input": "Hello from SageMaker."}, {}),
    "tts": _Example("/v1/audio/speech", ".wav", {"input": "Hello from SageMaker.", "voice": "vivian"}, {}),
    "audio": _Example(
        "/v1/audio/generate", ".wav", {"input": "rain on a roof", "audio_length": 2}, {"num_inference_steps": 4}
    ),
}


def run_demo(modality: str, *, model: str | None, out: Path, port: int | None, stay: bool) -> None:
    if engine_version() is None:
        raise OmniError(f"The demo needs vLLM-Omni. {install_hint('engine')}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the server is stopped either way
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OmniError(f"--out {out} cannot be used: {error.strerror}.") from None
    settings = _real_model(model) if model else _tiny_model(modality, out.resolve())
    example = _EXAMPLES[modality]
    body = example.body if model else example.body | example.small
    _console.print("$", *(f"{name}={shlex.quote(value)}" for name, value in settings.items()), "omni-sm-serve serve")
    with (
        LaunchedServer(settings, out / "serve.log", port=port) as server,
        httpx.Client(base_url=server.url, timeout=None, trust_env=False) as client,
    ):
        with _section(f"Starting the engine (a minute or two; its log is {server.log})") as report:
            server.wait_until_ready(on_phase=report)
        _invoke(client, example, body, "", out / f"{modality}{example.suffix}")
        adapters = [card["id"] for card in client.get("/v1/models").json()["data"] if card.get("parent")]
        for name in adapters[:1]:
            _invoke(client, example, body | {"lora": name}, name, out / f"{modality}-{name}{example.suffix}")
        if not model:
            _console.print("\nThe tiny model has random weights, so the results are noise. --model takes a real one.")
        if stay:
            _stay(server)


def _stay(server: LaunchedServer) -> None:
    proxy = Proxy(Client(server.url), Upstream(server.url), new_key())
    with serving(proxy, 0) as url, contextlib.suppress(KeyboardInterrupt):
        _console.print(f"Playground: {proxy.playground_at(url)}")
        _console.print(f"Still serving at {server.url}. Ctrl-C stops it.")
        server.process.wait()
        raise OmniError(f"The server stopped. {server.last_message()}")


def _real_model(model: str) -> dict[str, str]:
    has_adapters = Path(model, "adapters").is_dir()
    return {"SM_VLLM_MODEL": model, **({"SM_VLLM_ENABLE_LORA": "true"} if has_adapters else {})}


def _tiny_model(modality: str, out: Path) -> dict[str, str]:
    with _section(f"Building a tiny {modality} model with random weights"):
        # The build runs in a child process, so that torch's memory is freed afterwards.
        command = [sys.executable, "-m", tiny.__name__, str(out / "models"), modality]
        built = subprocess.run(command, capture_output=True, text=True, check=False)
        if built.returncode:
            raise OmniError(f"The tiny model could not be built:\n{built.stderr[-2000:]}")
    return {**tiny.environment(out / "models" / modality), "HF_HUB_OFFLINE": "1"}


def _invoke(client: httpx.Client, example: _Example, body: dict[str, Any], adapter: str, file: Path) -> None:
    headers = {"Content-Type": "application/json", _HEADER: f"route={example.route}"}
    is_image = example.suffix == ".png"
    with _section(f"Calling {example.route}" + (f" with the adapter {adapter} and the same seed" if adapter else "")):
        curl = [f"curl -sS {client.base_url.join('/invocations')}"]
        curl += [f"-H {shlex.quote(f'{name}: {value}')}" for name, value in headers.items()]
        curl += [f"-d {shlex.quote(json.dumps(body))}"]
        saving = "| jq -r '.data[0].b64_json' | base64 -d >" if is_image else "-o"
        _console.print("$", " \\\n    ".join([*curl, f"{saving} {shlex.quote(str(file))}"]))
        try:
            response = client.post("/invocations", headers=headers, json=body)
        except httpx.TransportError as error:
            raise OmniError(f"The server did not answer: {error!r}") from None
        if response.is_error:
            raise OmniError(f"The server answered {response.status_code}: {response.json()['error']['message']}")
        file.write_bytes(base64.b64decode(response.json()["data"][0]["b64_json"]) if is_image else response.content)
        _console.print(f"Saved {file} ({file.stat().st_size:,} bytes)")


@contextlib.contextmanager
def _section(title: str) -> Iterator[ProgressReporter]:
    _console.print(f"\n{title}", style="bold")
    with reporting(_console, lambda phase, seconds: f"  {phase}, {seconds:.0f} s") as report:
        yield report
    _console.print(f"Done in {report.seconds:.1f} s", style="dim")
