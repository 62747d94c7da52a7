"""Paying for compilation before the first caller does, and proving that each adapter works."""

import asyncio
import copy
import functools
import hashlib
import re
import time
from dataclasses import dataclass

import httpx

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.errors import BadRequestError, ConflictError, RequestError, StartupError, quoted
from omni_sm_serve.gateway.queue.work import Workload
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.offload import on_disk
from omni_sm_serve.gateway.request.pipeline import Pipeline
from omni_sm_serve.gateway.request.selection import Choice, Selector
from omni_sm_serve.gateway.upstream.inner import Inner, failure_of
from omni_sm_serve.gateway.upstream.placements import Placements
from omni_sm_serve.gateway.upstream.probes import probes_for, seeded, shortened
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.routes import CHAT, EDITS, IMAGES, VIDEO, VIDEO_JOBS, Lora, Route, RouteTable
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.settings import Settings

# No further adapter run starts after this long. Those left are proved when they are first asked for.
ADAPTER_SECONDS = 240.0
REQUEST_SECONDS = 900.0
_RETRY_SECONDS = 30.0

_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/]{64,}")
# A stream, and a batch of speech, fail inside a 200.
_LATE_ERROR = re.compile(rb'"error": ?(?:\{[^{}]*?"message": ?)?"((?:[^"\\]|\\.){1,1000})')


@dataclass(frozen=True)
class _Probe:
    route: Route
    fields: Fields


class Warmup:
    """One for each life of the engine: what it proves is lost when the engine restarts."""

    def __init__(
        self,
        settings: Settings,
        table: RouteTable,
        selector: Selector,
        pipeline: Pipeline,
        inner: Inner,
        workload: Workload,
    ) -> None:
        self._settings = settings
        self._table = table
        self._selector = selector
        self._pipeline = pipeline
        self._inner = inner
        self._workload = workload
        self._placements = Placements(selector, inner)
        self._probe: _Probe | None = None
        self._tried_routes: set[Route] = set()
        self._has_effect: dict[int, bool] = {}
        self._has_run: set[int] = set()
        self._proofs: dict[int, asyncio.Task[None]] = {}
        self._control_has_run = False
        self._compiled_for: dict[frozenset[str], Adapter] = {}
        self._one_at_a_time = asyncio.Lock()

    @property
    def main_route(self) -> Route | None:
        path = self._selector.profile.main_route or self._settings.default_route
        return self._table.find(path) if path else None

    @property
    def _runs_trials(self) -> bool:
        """A fused adapter compiles nothing, and its placement is its proof."""
        return self._selector.profile.lora_way != "fused" and self._settings.warmup != ()

    async def run(self) -> None:
        started = time.monotonic()
        await self._check_configured_adapters()
        for request in self._settings.warmup or ():
            await self._run_configured(request.route, request.body)
        if self._settings.warmup is None and self.main_route:
            await self._find_probe(self.main_route)
        adapters = await on_disk(self._usable_adapters)
        if self._settings.warmup == ():
            return
        try:
            await self._warm(adapters if self._runs_trials else [])
        except BadRequestError as error:
            raise StartupError(str(error)) from None
        seconds = round(time.monotonic() - started, 1)
        log.info("Warm-up took %s s.", seconds, extra={"fields": {"warmup_seconds": seconds}})

    def proof(self, adapter: Adapter, route: Route) -> asyncio.Task[None] | None:
        """Something to wait for before the adapter is used, unless it is known to work."""
        proofs = [self._shared_proof(part, route) for part in adapter.parts if self._is_unproved(part)]
        return self._workload.detach(_all_of(proofs)) if proofs else None

    def _is_unproved(self, adapter: Adapter) -> bool:
        return self._placements.is_due(adapter) or (self._runs_trials and not self._has_effect.get(adapter.id))

    def _shared_proof(self, adapter: Adapter, route: Route) -> asyncio.Task[None]:
        # Callers share one proof, and for a while its failure, so that their retries cost the GPU nothing.
        if adapter.id not in self._proofs:
            self._proofs[adapter.id] = task = self._workload.detach(self._place_and_prove(adapter, route))
            task.add_done_callback(functools.partial(self._forget_proof, adapter.id))
        return self._proofs[adapter.id]

    def _forget_proof(self, adapter_id: int, proof: asyncio.Task[None]) -> None:
        files_changed = not proof.cancelled() and isinstance(proof.exception(), ConflictError)
        proof.get_loop().call_later(0 if files_changed else _RETRY_SECONDS, self._proofs.pop, adapter_id)

    async def _place_and_prove(self, adapter: Adapter, route: Route) -> None:
        await self._placements.ensure(adapter)
        if self._runs_trials:
            await self._prove(adapter, route)

    async def _check_configured_adapters(self) -> None:
        """Those for which no time is left are placed at their first request."""
        deadline = time.monotonic() + ADAPTER_SECONDS
        can_apply = not (self.main_route and self._selector.obstacle(self.main_route))
        for adapter in await on_disk(self._selector.registry.all_current):
            try:
                self._selector.check_files(adapter)
                if can_apply and time.monotonic() < deadline:
                    await self._placements.ensure(adapter)
            except BadRequestError as error:
                await on_disk(self._selector.registry.give_up, adapter.name, error)

    async def add(self, adapter: Adapter) -> None:
        await self._placements.ensure(adapter)
        if not self._runs_trials:
            return
        first_try = adapter.id not in self._has_run
        try:
            await self._warm([adapter])
        except BadRequestError:
            if first_try and _is_new_kind(adapter, self._compiled_for):  # the engine keeps its layers
                await self._compile_all(time.monotonic() + ADAPTER_SECONDS)
            raise

    def _usable_adapters(self) -> list[Adapter]:
        registry, selector = self._selector.registry, self._selector
        route = self._probe.route if self._probe else self.main_route
        obstacle = route and selector.obstacle(IMAGES if selector.profile.kind == "unknown" else route)
        if registry.default and (obstacle or selector.profile.kind == "autoregressive"):
            reason = obstacle or "Only a diffusion model has a default adapter."
            raise StartupError(f"SM_VLLM_LORA_PATH cannot be used. {reason}")
        try:
            if obstacle and registry.all():
                raise BadRequestError(obstacle)
            return [selector.choice(registry.current(adapter)).adapter for adapter in registry.all()]
        except BadRequestError as error:
            log.warning("Requests for an adapter will be refused. %s", error)
            return []

    async def _run_configured(self, path: str, body: Fields) -> None:
        call = Call(path, body=jsoncodec.encode(body))
        try:
            call.follow(path, self._table)
            if call.route is VIDEO_JOBS:  # which would answer before anything has run
                call.follow(VIDEO.path, self._table)
            await self._pipeline.prepare(call)
            response = await self._send(call)
            late = _LATE_ERROR.search(response.content)
            failure = failure_of(response) or (late[1].decode(errors="replace") if late else None)
        except RequestError as error:
            failure = str(error)
        if failure:
            raise StartupError(f"The OMNI_SM_WARMUP request to {path} failed: {failure}")
        if self._probe is None and call.route.renders and not self._selector.obstacle(call.route):
            fields = copy.deepcopy(body)
            if call.route.form:
                forms.normalise(fields, call.route.form)
            self._pipeline.take_wish(call, fields)  # the probe runs with every adapter, and not with its own
            if not self._pipeline.guard(call, fields):
                await self._adopt(_Probe(call.route, seeded(call.route, fields)))

    async def _adopt(self, probe: _Probe) -> None:
        """A probe runs many times, so it takes few steps where the model allows that."""
        short = _Probe(probe.route, shortened(probe.route, probe.fields))
        works = self._selector.profile.kind != "autoregressive" and not failure_of(await self._render(short, None))
        self._probe = short if works else probe

    async def _find_probe(self, route: Route) -> None:
        if route.lora is Lora.FIELD and route not in (IMAGES, EDITS):
            route = VIDEO  # for jobs and the socket
        if self._probe or route in self._tried_routes:
            return
        failures = []
        for fields in probes_for(route, needs_image=self._selector.profile.needs_image, cpu=self._settings.cpu):
            failures.append(failure_of(await self._render(_Probe(route, fields), None)))
            if failures[-1] is None:
                self._probe = _Probe(route, fields)
                return
        self._tried_routes.add(route)
        log.warning(
            "The automatic warm-up on %s failed (%s). The first requests may be slow, and adapters are not proved to "
            "have an effect. OMNI_SM_WARMUP takes a request that suits the model.",
            route.path,
            failures[0] if failures else "it has no request for that route",
        )

    async def _warm(self, adapters: list[Adapter]) -> None:
        """Highest rank first: the engine's buffers then grow only once."""
        deadline = time.monotonic() + ADAPTER_SECONDS
        adapters = sorted(adapters, key=lambda adapter: -adapter.rank)
        if adapters and self.main_route:
            await self._find_probe(self.main_route)
        if self._probe is None:
            return
        kinds = dict(self._compiled_for)
        for adapter in adapters:
            if _is_new_kind(adapter, kinds):
                kinds[adapter.targets] = adapter
                if time.monotonic() < deadline:
                    await self._prove(adapter, self._probe.route)
        if kinds != self._compiled_for or not adapters:
            self._compiled_for = kinds
            await self._compile_all(deadline)
        for adapter in adapters:
            if time.monotonic() < deadline:
                await self._prove(adapter, self._probe.route)
        if left := [adapter.name for adapter in adapters if adapter.id not in self._has_effect]:
            log.warning("No time was left to warm up %s. Each is proved at its first request.", ", ".join(left))

    async def _compile_all(self, deadline: float) -> None:
        """New target layers change the model, which voids what was compiled for the base and for other adapters."""
        profile, probe = self._selector.profile, self._probe
        if probe is None or profile.kind == "autoregressive":
            return
        # A batch compiles apart from a single request. Of four at once, one runs alone and the rest together.
        count = 4 if profile.kind == "diffusion" and profile.batch_size > 1 else int(len(self._has_effect) > 1)
        for choice in [*map(Choice, self._compiled_for.values()), None]:
            if time.monotonic() < deadline:
                async with self._one_at_a_time:
                    await asyncio.gather(*(self._render(probe, choice) for _ in range(count)))

    async def _prove(self, adapter: Adapter, route: Route) -> None:
        async with self._one_at_a_time:
            if adapter.id not in self._has_effect:
                await self._find_probe(CHAT if route.lora in (Lora.MODEL, Lora.EITHER) else route)
                self._has_effect[adapter.id] = self._probe is None or await self._changes(self._probe, adapter)
        if not self._has_effect[adapter.id]:
            raise BadRequestError(
                f"The adapter {quoted(adapter.name)} in {adapter.path} has no effect: the same seed gives the same "
                "result without it. It was made for another model, or names layers that the engine does not adapt.",
                param="lora",
            )

    async def _changes(self, probe: _Probe, adapter: Adapter) -> bool:
        # The low bits of a result change once an adapter has been loaded, and in a batch. So the base model runs
        # second, and as this adapter at scale 0: until the proof is over, no caller can share a batch with that.
        on = self._selector.choice(adapter)
        self._has_run.add(adapter.id)
        off = None if on.by_name else Choice(adapter, scale=0)
        adapted, base = [await self._render(probe, choice) for choice in (on, off)]
        if failure := failure_of(base):
            raise RequestError(f"The base model failed after the adapter {quoted(adapter.name)} had run: {failure}")
        if failure := failure_of(adapted):
            raise BadRequestError(
                f"The engine cannot run the adapter {quoted(adapter.name)} in {adapter.source}: {failure}", param="lora"
            )
        result = _media_digest(adapted)
        if on.by_name or result is None:
            return True  # a few tokens may well be the same
        if not self._control_has_run:
            self._control_has_run = True
            if _media_digest(await self._render(probe, off)) != _media_digest(base):
                log.warning(
                    "One seed gives this model different results, so no adapter can be proved to have an effect."
                )
        return result != _media_digest(base)

    async def _render(self, probe: _Probe, choice: Choice | None) -> httpx.Response:
        call = Call(probe.route.path, route=probe.route, choice=choice)
        self._pipeline.encode(call, dict(probe.fields))
        return await self._send(call)

    async def _send(self, call: Call) -> httpx.Response:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                return await self._inner.send(call)
        except TimeoutError:
            return httpx.Response(504, text=f"No reply within {REQUEST_SECONDS:g} s.")


async def _all_of(proofs: list[asyncio.Task[None]]) -> None:
    for proof in proofs:
        await proof


def _is_new_kind(adapter: Adapter, kinds: dict[frozenset[str], Adapter]) -> bool:
    return adapter.targets not in kinds or kinds[adapter.targets].rank < adapter.rank


def _media_digest(response: httpx.Response) -> bytes | None:
    """JSON replies differ anyway, in their times. Only their media counts."""
    is_json = "json" in response.headers.get("content-type", "")
    media = b"".join(_BASE64_RUN.findall(response.content)) if is_json else response.content
    return hashlib.sha256(media).digest() if media else None
