"""Verifies that an adapter works, before a caller's request runs with it."""

import asyncio
import functools
import hashlib
import re

import httpx

from omni_sm_serve.adapters.files import id_of
from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import BadRequestError, ConflictError, RequestError, StartupError, quoted
from omni_sm_serve.gateway.lora.select import SelectedAdapter, Selector
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.upstream.client import EngineClient, failure_of
from omni_sm_serve.gateway.warmup.runner import SampleRequest, WarmupRunner
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import FUSING_FAILED, PROBE_ADAPTER
from omni_sm_serve.protocol.routes import CHAT, Lora, Route

_RETRY_SECONDS = 30.0
_PROBE = SelectedAdapter(Adapter("probe", PROBE_ADAPTER, id_of(PROBE_ADAPTER)))
_BASE64_RUN = re.compile(rb"[A-Za-z0-9+/]{64,}")


class AdapterVerifier:
    """Has the plugin find a layer for each of an adapter's tensors. An adapter that is not fused is also tried out."""

    def __init__(
        self, selector: Selector, runner: WarmupRunner, engine: EngineClient, in_flight: InFlight, backlog: Backlog
    ) -> None:
        self._selector = selector
        self._facts = selector.facts
        self._runner = runner
        self._engine = engine
        self._in_flight = in_flight
        self._backlog = backlog
        self._under_way: dict[int, asyncio.Task[None]] = {}
        self._placed: set[int] = set()
        self._control_has_run = False
        # By adapter id: those that a trial has sent to the engine, and the outcome of those that it could run.
        self.tried: set[int] = set()
        self.has_effect: dict[int, bool] = {}

    @property
    def need_trials(self) -> bool:
        """Says whether adapters are tried out. A fused one compiles nothing, and works once its tensors are placed."""
        return self._facts.profile.lora_way != "fused" and self._selector.settings.warmup != ()

    async def wait_for(self, adapter: Adapter, call: Call) -> None:
        """Waits until each part of the adapter is verified. The verification goes on if the caller leaves."""
        tasks = [self._verification(part, call.route) for part in adapter.parts if self._is_unverified(part)]
        if not tasks:
            return
        with self._backlog.waiting(call.tenant):
            for task in tasks:
                await asyncio.shield(task)

    async def place(self, adapter: Adapter) -> None:
        if not self._is_unplaced(adapter):
            return
        verdict = await self._engine.check_placement(adapter.path, adapter.id)
        await on_disk(adapter.check_unchanged)  # the worker may have finished a long render first
        if verdict.fault:
            raise adapter.refusal(verdict.fault)
        if verdict.error:
            raise RequestError(f"The engine failed to load the adapter {quoted(adapter.name)}: {verdict.error}")
        self._placed.add(adapter.id)

    async def try_out(self, adapter: Adapter, route: Route) -> None:
        if route.lora in (Lora.MODEL, Lora.EITHER):
            route = CHAT
        async with self._runner.exclusive:
            if adapter.id not in self.has_effect:
                await self._runner.find(route)
                sample = self._runner.sample
                self.has_effect[adapter.id] = sample is None or await self._changes(sample, adapter)
        if not self.has_effect[adapter.id]:
            raise BadRequestError(
                f"The adapter {quoted(adapter.name)} in {adapter.source} has no effect: the same seed gives the same "
                "result without it. It was made for another model, or names layers that the engine does not adapt.",
                param="lora",
            )

    async def prove_fusing(self) -> None:
        """Raises unless a made-up adapter changes the sample's result, and the base model then returns exactly.

        The plugin's targets may match on an engine that we have never seen, and yet be used in another way there.
        """
        if (sample := self._runner.sample) is None or self._facts.profile.lora_way != "fused":
            return

        async def render(selected: SelectedAdapter | None = None) -> bytes | None:
            response = await self._runner.run(sample, selected)
            if failure := failure_of(response):
                raise StartupError(f"{FUSING_FAILED} The engine answered {failure}")
            return _media_digest(response)

        # The first of these may still differ, as a CUDA graph is captured in it.
        first, base = await render(), await render()
        if base is None or (first != base and base != await render()):
            log.warning("One seed does not give this model the same media twice, so fusing cannot be proved.")
            return
        adapted, base_again = await render(_PROBE), await render()
        if adapted == base or base_again != base:
            fault = "An adapter had no effect." if adapted == base else "The base model did not return exactly."
            raise StartupError(f"{FUSING_FAILED} {fault}")
        log.info("Fusing is proved: an adapter changes the result, and the base model returns exactly.")

    def _is_unplaced(self, adapter: Adapter) -> bool:
        return self._facts.profile.lora_way != "engine" and adapter.id not in self._placed

    def _is_unverified(self, adapter: Adapter) -> bool:
        if self._is_unplaced(adapter):
            return True
        return self.need_trials and not self.has_effect.get(adapter.id)

    def _verification(self, adapter: Adapter, route: Route) -> asyncio.Task[None]:
        # Callers share one verification, and for a while its failure, so that their retries cost the GPU nothing.
        if adapter.id not in self._under_way:
            task = self._in_flight.detach(self._verify(adapter, route))
            task.add_done_callback(functools.partial(self._forget, adapter.id))
            self._under_way[adapter.id] = task
        return self._under_way[adapter.id]

    def _forget(self, adapter_id: int, task: asyncio.Task[None]) -> None:
        files_changed = not task.cancelled() and isinstance(task.exception(), ConflictError)
        delay = 0 if files_changed else _RETRY_SECONDS
        task.get_loop().call_later(delay, self._under_way.pop, adapter_id)

    async def _verify(self, adapter: Adapter, route: Route) -> None:
        await self.place(adapter)
        if self.need_trials:
            await self.try_out(adapter, route)

    async def _changes(self, sample: SampleRequest, adapter: Adapter) -> bool:
        # The low bits of a result change once an adapter has been loaded, and in a batch. So the base model runs
        # second, and as this adapter at scale 0: until it is verified, no caller can share a batch with that.
        on = self._selector.select(adapter)
        off = None if on.by_name else SelectedAdapter(adapter, scale=0)
        self.tried.add(adapter.id)
        adapted = await self._runner.run(sample, on)
        base = await self._runner.run(sample, off)
        _check_both_ran(adapter, adapted, base)
        result = _media_digest(adapted)
        if on.by_name or result is None:
            return True  # a few tokens may well be the same
        if not self._control_has_run:
            await self._run_control(sample, off, base)
        return result != _media_digest(base)

    async def _run_control(self, sample: SampleRequest, off: SelectedAdapter | None, base: httpx.Response) -> None:
        self._control_has_run = True
        again = await self._runner.run(sample, off)
        if _media_digest(again) != _media_digest(base):
            log.warning("One seed gives this model different results, so no adapter can be checked for an effect.")


def _check_both_ran(adapter: Adapter, adapted: httpx.Response, base: httpx.Response) -> None:
    if failure := failure_of(base):
        raise RequestError(f"The base model failed after the adapter {quoted(adapter.name)} had run: {failure}")
    if failure := failure_of(adapted):
        raise BadRequestError(
            f"The engine cannot run the adapter {quoted(adapter.name)} in {adapter.source}: {failure}", param="lora"
        )


def _media_digest(response: httpx.Response) -> bytes | None:
    """Returns a hash of a reply's media alone, as JSON replies always differ in their times."""
    media = response.content
    if "json" in response.headers.get("content-type", ""):
        media = b"".join(_BASE64_RUN.findall(media))
    if not media:
        return None
    return hashlib.sha256(media).digest()
