"""Runs the gateway in this process and the engine in a child, and supervises both until a signal or a failure."""

import asyncio
import contextlib
import os
import shlex
import signal
import socket
import tempfile
from collections.abc import Generator
from typing import Any

import uvicorn
import uvloop

from omni_sm_serve import store
from omni_sm_serve.engine import hub_token
from omni_sm_serve.engine.command import KEEP_ALIVE_SECONDS, TLS_FLAGS, engine_command
from omni_sm_serve.engine.compile_cache import CompileCache
from omni_sm_serve.engine.gpus import has_gpu
from omni_sm_serve.engine.headless import HeadlessStage
from omni_sm_serve.engine.process import EngineProcess, free_port
from omni_sm_serve.engine.relay import Relay
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.errors import SettingsError, StartupError, install_hint
from omni_sm_serve.gateway.middleware import SupervisedGateway
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import FUSING_FAILED
from omni_sm_serve.protocol import limits
from omni_sm_serve.serve.socket_protocol import bounded_protocol
from omni_sm_serve.serve.tuning import tune_process
from omni_sm_serve.settings import Settings

# SageMaker sends SIGKILL 30 s after SIGTERM.
DRAIN_SECONDS = 25.0
_ENGINE_STOP_SECONDS = 2.0
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Longer than a client keeps an idle connection, so that we never close one that it is about to use.
_CALLER_KEEP_ALIVE_SECONDS = 620


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Generator[None, None, None]:
        yield  # uvicorn would close the port at once, and /ping must go on saying "draining"


def serve(settings: Settings) -> None:
    """Serves until a signal arrives. Raises StartupError with the cause if the engine fails."""
    if region := os.environ.get("AWS_REGION"):  # boto3 reads only the other name, in the hooks and the engine too
        os.environ.setdefault("AWS_DEFAULT_REGION", region)
    signals: list[int] = []
    cause = _run_with_cache(settings, signals, checks_store=True)
    if cause and FUSING_FAILED in cause and settings.fuse_lora and not signals:
        log.warning("The engine starts again, and applies adapters itself. %s", cause)
        cause = _run_with_cache(settings.model_copy(update={"fuse_lora": False}), signals, checks_store=False)
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if cause and "NotImplementedError" in cause and not (settings.cpu or has_gpu()):
        cause = f"No GPU is visible. Give the container one (--gpus all), or set OMNI_SM_CPU=true. {cause}"
    if cause:
        raise StartupError(cause)
    log.info("Stopped.")


def _run_with_cache(settings: Settings, signals: list[int], *, checks_store: bool) -> str | None:
    """Runs the engine with the store's compile cache, and once more without it if that may be why it failed."""
    # A headless stage cannot tell when it has compiled.
    cache = CompileCache(store.open_store(settings.store)) if settings.store and not settings.headless else None
    cause = _run(settings, cache, signals, checks_store=checks_store)
    if cause and cache and cache.may_be_at_fault and FUSING_FAILED not in cause:
        log.warning("The compile cache is removed, and the engine starts again without it. %s", cause)
        cache.discard()
        return None if signals else _run(settings, cache, signals, checks_store=False)
    return cause


def _run(settings: Settings, cache: CompileCache | None, signals: list[int], *, checks_store: bool) -> str | None:
    """Runs the engine once, and returns why it ended, or None for a signal.

    `signals` collects the signals received, so that one that arrives between two runs is not lost.
    """
    version, port = engine_version(), free_port()
    with _scratch_directory() as scratch:
        command = engine_command(settings, port=port, version=version or "", scratch=scratch)
        if version is None:
            raise StartupError(
                f"vLLM-Omni is not installed. {install_hint('engine')}. "
                "To use an engine that runs elsewhere: OMNI_SM_UPSTREAM=URL uvicorn omni_sm_serve.app:app"
            )
        relay = (HeadlessStage if settings.headless else Relay)(f"http://127.0.0.1:{port}", KEEP_ALIVE_SECONDS)
        gateway = SupervisedGateway(relay, settings, busy=lambda: engine.busy(), scratch=scratch)
        server = _Server(_config(gateway, settings))
        with _listen(settings) as listener:
            command = hub_token.resolved(command)
            if settings.store and checks_store:  # now, as the model takes minutes to load
                store.check(store.open_store(settings.store))
            gateway.skip_store_check()
            if cache:
                command.environment.update(cache.restore(settings, version))
                gateway.on_ready(cache.note_ready)
            log.info("Listening on port %d. Starting: vllm %s", settings.port, shlex.join(command.arguments))
            engine = EngineProcess(command, scratch)
            gateway.on_ready(engine.log_filter.note_ready)
            try:
                tune_process()
                return uvloop.run(_supervise(server, listener, gateway, engine, signals))
            finally:
                for number in _STOP_SIGNALS:
                    signal.signal(number, lambda number, _: signals.append(number))
                engine.stop(0)


def _scratch_directory() -> tempfile.TemporaryDirectory[str]:
    try:
        return tempfile.TemporaryDirectory(prefix="omni-sm-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(f"No temporary directory can be made ({error}). Set TMPDIR to a writable one.") from None


async def _supervise(
    server: uvicorn.Server,
    listener: socket.socket,
    gateway: SupervisedGateway,
    engine: EngineProcess,
    signals: list[int],
) -> str | None:
    loop = asyncio.get_running_loop()
    ending: asyncio.Future[str | None] = loop.create_future()

    def end(cause: str | None) -> None:
        if not ending.done():
            ending.set_result(cause)

    def note_signal(number: int) -> None:
        signals.append(number)
        end(None)

    for number in _STOP_SIGNALS:
        loop.add_signal_handler(number, note_signal, number)
    if signals:
        end(None)
    gateway.on_failure(end)
    exited = asyncio.create_task(engine.wait())
    exited.add_done_callback(lambda task: None if task.cancelled() else end(task.result()))
    serving = asyncio.create_task(server.serve([listener]))
    serving.add_done_callback(lambda _: end("The HTTP server stopped."))

    cause = await ending
    engine_exited = exited.done()
    if cause:
        gateway.fail(cause)
    else:
        await gateway.drain(DRAIN_SECONDS)
    exited.cancel()
    await asyncio.sleep(0.05)  # the interrupted requests and sockets say why, before the engine goes
    await asyncio.gather(
        asyncio.to_thread(engine.stop, _ENGINE_STOP_SECONDS), gateway.wait_for_jobs(_ENGINE_STOP_SECONDS)
    )
    server.should_exit = True
    await asyncio.wait([serving], timeout=1.0)
    detail = engine.causes.of_stage() or (engine.causes.of_exit() if engine_exited else None)
    return f"{cause} {detail}" if cause and detail else cause


def _config(gateway: SupervisedGateway, settings: Settings) -> uvicorn.Config:
    options = settings.engine_options
    tls: dict[str, Any] = {
        flag.replace("-", "_"): int(value) if value.isdigit() else value
        for flag, value in options.items()
        if flag in TLS_FLAGS
    }
    config = uvicorn.Config(
        gateway,
        interface="asgi3",
        lifespan="on",
        log_config=None,
        log_level="critical",  # what it would report, the gateway has logged already
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_CALLER_KEEP_ALIVE_SECONDS,
        ws=bounded_protocol(settings.max_body_bytes),
        ws_max_size=limits.SOCKET_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_timeout=None,  # SageMaker pings by itself, and a pong cannot pass a message that waits for the engine
        **tls,
    )
    try:
        config.load()
    except (OSError, TypeError, ValueError, AssertionError) as error:
        raise SettingsError(f"The SM_VLLM_SSL_* settings cannot be used: {error!r}") from None
    return config


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise SettingsError(
            f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}). "
            "SM_VLLM_HOST and SAGEMAKER_BIND_TO_PORT or SM_VLLM_PORT choose the address."
        ) from None
