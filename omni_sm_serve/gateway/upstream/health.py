"""Tracks whether requests would succeed now. /ping answers from this state, and never waits for the engine."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Literal

from omni_sm_serve.errors import BadGatewayError, OmniError, RequestError, UnavailableError
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.upstream.client import EngineClient
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import STALL_SETTING
from omni_sm_serve.protocol.error_shape import read_engine_error

Phase = Literal["loading", "warming", "ready", "unhealthy", "failed", "draining"]

PROBE_SECONDS = 1.0
PROBE_TIMEOUT_SECONDS = 3.0
BAD_SECONDS = 15.0
# A render or a compilation can hold the engine's event loop. A busy engine may be silent this long.
BUSY_SILENCE_SECONDS = 900.0

_SILENT = "The engine does not answer its health check."
_REASONS: dict[Phase, str] = {
    "loading": "The engine is loading the model, or is not reachable yet. Retry when /ping answers 200.",
    "warming": "The server is warming up. Retry when /ping answers 200.",
    "draining": "The server is draining before it shuts down. Retry, and another instance will answer.",
}


class Health:
    """Probes the engine, runs `prepare` each time it comes up, and keeps the server's phase."""

    def __init__(
        self,
        engine: EngineClient,
        in_flight: InFlight,
        prepare: Callable[[], Awaitable[None]],
        busy: Callable[[], bool] | None,
    ) -> None:
        self._engine = engine
        self._in_flight = in_flight
        self._prepare = prepare
        self._busy = busy or (lambda: in_flight.busy or self.phase == "warming")
        self._task: asyncio.Task[None] | None = None
        self._probed = asyncio.Event()
        self._reason = _REASONS["loading"]
        self._trouble: str | None = None
        self.phase: Phase = "loading"
        self.restarts = 0
        # Called with the cause when the engine is lost or the warm-up fails.
        self.on_failure: Callable[[str], None] = lambda cause: None
        self.on_ready: list[Callable[[], None]] = []

    def start(self) -> None:
        if self.phase == "loading":  # a signal may have come first
            self._task = asyncio.create_task(self._run())

    def stop(self) -> None:
        if self._task:
            self._task.cancel()

    def status(self) -> tuple[Phase, str | None]:
        """Returns the phase, and the reason if it is not ready. One failed probe shows here, but refuses no request."""
        if self.phase == "ready":
            return ("unhealthy", self._trouble) if self._trouble else ("ready", None)
        return self.phase, self._reason

    def refusal(self) -> RequestError:
        return (BadGatewayError if self.phase == "unhealthy" else UnavailableError)(self._reason)

    async def wait_for_first_probe(self, seconds: float) -> None:
        """Waits briefly for the first probe, so that an engine that is already up is not reported as loading."""
        if not self._probed.is_set():
            try:
                await asyncio.wait_for(self._probed.wait(), seconds)
            except TimeoutError:
                return

    def drain(self) -> None:
        self.stop()
        self._enter("draining")

    def fail(self, cause: str) -> None:
        """Marks the engine as lost for good, and ends all requests in flight."""
        self.stop()
        self._enter("failed", cause)
        self._in_flight.abort(BadGatewayError(cause))

    def _enter(self, phase: Phase, reason: str = "") -> None:
        self.phase, self._reason = phase, reason or _REASONS.get(phase, "")
        (log.error if reason else log.info)(reason or f"The server is {phase}.", extra={"fields": {"phase": phase}})

    async def _run(self) -> None:
        while True:
            while await self._probe():
                self._probed.set()
                await asyncio.sleep(PROBE_SECONDS / 4)
            if self.phase == "unhealthy":
                self.restarts += 1
            self._trouble = None
            self._enter("warming")
            preparing = asyncio.create_task(self._get_ready())
            try:
                cause = await self._watch()
            finally:
                preparing.cancel()
            self._enter("unhealthy", cause)
            self._in_flight.abort(BadGatewayError(cause))
            self.on_failure(cause)

    async def _get_ready(self) -> None:
        asyncio.get_running_loop().call_later(0.5, self._probed.set)
        while self.phase == "warming":
            try:
                await self._prepare()
                if (trouble := await self._probe()) not in (None, _SILENT):  # the warm-up may have killed a stage
                    raise BadGatewayError(str(trouble))
            except BadGatewayError:  # `_watch` decides whether the engine is gone
                await self._until_healthy()
            except Exception as error:
                if await self._probe() not in (None, _SILENT):  # then the error is only a sign of that
                    await self._until_healthy()
                    continue
                if not isinstance(error, OmniError):
                    log.exception("Start-up failed unexpectedly.")
                self.fail(f"Start-up failed. {error}")
                self.on_failure(self._reason)
            else:
                self._enter("ready")
                for callback in self.on_ready:
                    callback()
        self._probed.set()

    async def _until_healthy(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            if await self._probe() is None:
                return

    async def _watch(self) -> str:
        """Probes the engine until it is lost, and returns the cause."""
        answered = good = time.monotonic()
        while time.monotonic() - good < BAD_SECONDS or not self._trouble:
            await asyncio.sleep(PROBE_SECONDS)
            trouble, now = await self._probe(), time.monotonic()
            busy = self._busy()  # called on every probe, as it may compare with its previous call
            if trouble is not _SILENT:
                answered = now
            elif busy and now - answered < BUSY_SILENCE_SECONDS:
                trouble = None
            if trouble is None:
                good = now
            self._trouble = trouble
        return f"{self._trouble} This has lasted {time.monotonic() - good:.0f} s."

    async def _probe(self) -> str | None:
        """Returns what is wrong with the engine, or None if it is healthy."""
        try:
            async with asyncio.timeout(PROBE_TIMEOUT_SECONDS):
                response = await self._engine.get("/health")
        except TimeoutError:
            return _SILENT
        except BadGatewayError as error:
            return str(error)
        if not response.is_server_error:
            return None
        if STALL_SETTING in response.text:
            return read_engine_error(response.status_code, response.content)
        return f"The engine's health check answers {response.status_code}: one of its stages has died."
