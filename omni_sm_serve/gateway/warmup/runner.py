"""Finds a small request that the model accepts, and runs it."""

import asyncio
import re
from dataclasses import dataclass

import httpx

from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import RequestError, StartupError
from omni_sm_serve.gateway.lora.select import SelectedAdapter
from omni_sm_serve.gateway.queue.budget import BodyBudget, ByteReservation
from omni_sm_serve.gateway.request.call import Call, CheckedRequest
from omni_sm_serve.gateway.request.pipeline import Pipeline
from omni_sm_serve.gateway.upstream.client import EngineClient, failure_of
from omni_sm_serve.gateway.warmup.bodies import samples_for, seeded, shortened, streamed
from omni_sm_serve.logs import log
from omni_sm_serve.models import reports_token_limit
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.routes import (
    SPEECH,
    VIDEO,
    VIDEO_JOBS,
    Route,
    RouteTable,
    check_method,
)
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.settings import Settings, WarmupRequest

REQUEST_SECONDS = 900.0
_SPEECH_BURSTS = (3, 16, 16)

# A stream, and a batch of speech, fail inside a 200.
_LATE_ERROR = re.compile(rb'"error": ?(?:\{[^{}]*?"message": ?)?"((?:[^"\\]|\\.){1,1000})')


@dataclass(frozen=True)
class SampleRequest:
    route: Route
    fields: Fields


class WarmupRunner:
    def __init__(
        self, settings: Settings, table: RouteTable, facts: EngineFacts, pipeline: Pipeline, engine: EngineClient
    ) -> None:
        self._settings = settings
        self._table = table
        self._facts = facts
        self._pipeline = pipeline
        self._engine = engine
        self._tried_routes: set[Route] = set()
        self.sample: SampleRequest | None = None
        # How the engine has failed, and not just refused, where it should have rendered without an adapter.
        self.failure: str | None = None
        # For a run that must not share a batch with another of ours.
        self.exclusive = asyncio.Lock()

    @property
    def main_route(self) -> Route | None:
        path = self._facts.profile.main_route or self._settings.default_route
        return self._table.find(path) if path else None

    async def find(self, route: Route) -> None:
        """Tries the automatic requests of a route, unless there is a sample already."""
        if route.makes == "video":
            route = VIDEO  # for jobs and the socket
        if self.sample or route in self._tried_routes:
            return
        first_failure = server_error = None
        voices = await self._engine.voices() if route is SPEECH else []
        for fields in samples_for(route, self._facts.profile, voices, cpu=self._settings.cpu):
            failure = failure_of(response := await self.run(SampleRequest(route, fields), None))
            if failure is None or reports_token_limit(failure):
                self.sample = SampleRequest(route, fields)
                self._facts.heard_sample_rate = _rate_of(response.content)
                return
            first_failure = first_failure or failure
            server_error = server_error or (failure if response.is_server_error else None)
        self.failure = self.failure or server_error
        self._tried_routes.add(route)
        log.warning(
            "The automatic warm-up on %s failed (%s). The first requests may be slow, and adapters are not checked "
            "for an effect. OMNI_SM_WARMUP takes a request that suits the model.",
            route.path,
            first_failure or "it has no request for that route",
        )

    async def run_configured(self, configured: WarmupRequest) -> SampleRequest:
        """Runs one request of OMNI_SM_WARMUP, and returns it without its adapter. Raises if it fails."""
        try:
            checked = await self._check(configured)
            failure = _any_failure(await self._send(checked))
        except RequestError as error:
            failure = str(error)
        if failure:
            raise StartupError(f"The OMNI_SM_WARMUP request to {configured.route} failed: {failure}")
        return SampleRequest(checked.call.route, checked.fields)

    async def repeat_briefly(self, sample: SampleRequest) -> None:
        """Runs a request again with two steps. It does no harm if the model refuses so few."""
        await self.run(SampleRequest(sample.route, shortened(sample.fields)), None)

    async def adopt(self, sample: SampleRequest) -> None:
        """Makes a configured request the one with which adapters are verified."""
        self.sample = SampleRequest(sample.route, seeded(sample.fields))
        if self._facts.profile.kind == "autoregressive":
            return
        # It runs many times, so it takes few steps where the model allows that.
        short = SampleRequest(sample.route, shortened(self.sample.fields))
        if not failure_of(await self.run(short, None)):
            self.sample = short

    async def run(self, sample: SampleRequest, selected: SelectedAdapter | None) -> httpx.Response:
        call = Call(sample.route.path, route=sample.route)
        return await self._send(CheckedRequest(call, sample.fields, selected))

    async def run_at_once(self, sample: SampleRequest, selected: SelectedAdapter | None, count: int) -> None:
        async with self.exclusive:
            responses = await asyncio.gather(*(self.run(sample, selected) for _ in range(count)))
        for response in responses:
            if selected is None and response.is_server_error:
                self.failure = failure_of(response)

    async def run_speech_bursts(self) -> None:
        """Has a speech model stream to several callers at once, as its kernels compile again for larger batches."""
        if self.sample is None or self.sample.route is not SPEECH or self._facts.profile.kind != "autoregressive":
            return
        stream = SampleRequest(SPEECH, streamed(self.sample.fields))
        for count in () if self._settings.cpu else _SPEECH_BURSTS:  # nothing is compiled on a CPU
            # A stream that reaches its token limit may be broken off. The next health check finds a real failure.
            await asyncio.gather(*(self.run(stream, None) for _ in range(count)), return_exceptions=True)

    async def _check(self, configured: WarmupRequest) -> CheckedRequest:
        call = Call(configured.route).redirected(configured.route, self._table)
        check_method(call.route, call.method)
        if call.route is VIDEO_JOBS:  # which would answer before anything has run
            call = call.redirected(VIDEO.path, self._table)
        body = b"".join(jsoncodec.encode(configured.body))
        budget = BodyBudget(self._settings.max_body_bytes)  # its own, as no caller competes yet
        return await self._pipeline.check(call, body, ByteReservation(budget))

    async def _send(self, checked: CheckedRequest) -> httpx.Response:
        request = await self._pipeline.encode(checked)
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                return await self._engine.send(request)
        except TimeoutError:
            return httpx.Response(504, text=f"No reply within {REQUEST_SECONDS:g} s.")


def _rate_of(reply: bytes) -> int | None:
    return int.from_bytes(reply[24:28], "little") if reply[:4] + reply[8:16] == b"RIFFWAVEfmt " else None


def _any_failure(response: httpx.Response) -> str | None:
    if failure := failure_of(response):
        return failure
    if late := _LATE_ERROR.search(response.content):
        return late[1].decode(errors="replace")
    return None
