"""Runs the warm-up, which comes between the engine's first answer and the first 200 from /ping."""

import time

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import BadRequestError, StartupError
from omni_sm_serve.gateway.lora.select import Selector
from omni_sm_serve.gateway.upstream.client import FactLoader
from omni_sm_serve.gateway.warmup.precompile import Precompiler, TimeBudget
from omni_sm_serve.gateway.warmup.runner import WarmupRunner
from omni_sm_serve.gateway.warmup.verify_adapters import AdapterVerifier
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.routes import EDITS, IMAGES, Route


class Warmup:
    def __init__(
        self,
        selector: Selector,
        fact_loader: FactLoader,
        runner: WarmupRunner,
        verifier: AdapterVerifier,
        precompiler: Precompiler,
    ) -> None:
        self._fact_loader = fact_loader
        self._selector = selector
        self._registry = selector.registry
        self._configured = selector.settings.warmup
        self._runner = runner
        self._verifier = verifier
        self._precompiler = precompiler

    async def run(self) -> None:
        started = time.monotonic()
        adapters = await self._place_adapters()
        await self._run_requests()
        self._check_engine_works()
        self._check_default_applies()
        if not self._can_be_chosen(adapters) or not self._verifier.need_trials:
            adapters = []
        if self._configured == ():
            return
        try:
            await self._precompiler.warm(adapters)
        except BadRequestError as error:
            raise StartupError(str(error)) from None
        self._check_engine_works()
        if (self._selector.settings.enable_lora or self._registry.default) and not self._obstacle():
            await self._verifier.prove_fusing()
        seconds = round(time.monotonic() - started, 1)
        log.info("Warm-up took %s s.", seconds, extra={"fields": {"warmup_seconds": seconds}})

    def _check_engine_works(self) -> None:
        """Raises after a 5xx, so that an update does not replace a working fleet by one that fails every request."""
        if self._runner.failure:
            raise StartupError(
                f"The engine failed in the warm-up ({self._runner.failure}). If only that request does not suit the "
                "model, give one that does in OMNI_SM_WARMUP."
            )

    async def _place_adapters(self) -> list[Adapter]:
        """Returns the adapters that pass their checks. Any for which no time is left is placed at its first request."""
        budget, route = TimeBudget(), self._runner.main_route
        can_apply = route is None or self._selector.obstacle(route) is None
        usable = []
        for adapter in await on_disk(self._registry.all_current):
            try:
                self._selector.check_files(adapter)
                if can_apply:
                    await self._fact_loader.load_adapter(adapter)
                if can_apply and budget.remains:
                    await self._verifier.place(adapter)
            except BadRequestError as error:
                await on_disk(self._registry.reject_at_startup, adapter.name, error)
            else:
                usable.append(adapter)
        return usable

    async def _run_requests(self) -> None:
        runner = self._runner
        if self._configured is None and runner.main_route:
            await runner.find(runner.main_route)
            await runner.run_speech_bursts()
        for configured in self._configured or ():
            sample = await runner.run_configured(configured)
            takes_adapters = sample.route.renders and not self._selector.obstacle(sample.route)
            if takes_adapters and runner.sample is None:
                await runner.adopt(sample)
            elif self._may_get_a_graph(sample.route):
                await runner.repeat_briefly(sample)

    def _may_get_a_graph(self, route: Route) -> bool:
        """Returns whether a second render pays off, as a CUDA graph is captured in the second render of its size."""
        return route in (IMAGES, EDITS) and self._selector.facts.profile.lora_way == "fused"

    def _obstacle(self) -> str | None:
        """Returns why this model takes no adapter, if that is known."""
        route = self._runner.main_route
        if self._runner.sample:
            route = self._runner.sample.route
        if route is None:
            return None
        if self._selector.facts.profile.kind == "unknown":
            route = IMAGES
        return self._selector.obstacle(route)

    def _check_default_applies(self) -> None:
        if self._registry.default is None:
            return
        if obstacle := self._obstacle():
            raise StartupError(f"SM_VLLM_LORA_PATH cannot be used. {obstacle}")
        if self._selector.facts.profile.kind == "autoregressive":
            raise StartupError("SM_VLLM_LORA_PATH cannot be used. Only a diffusion model has a default adapter.")

    def _can_be_chosen(self, adapters: list[Adapter]) -> bool:
        try:
            for adapter in adapters:
                if obstacle := self._obstacle():
                    raise BadRequestError(obstacle)
                self._selector.select(adapter)
        except BadRequestError as error:
            log.warning("Requests for an adapter will be refused. %s", error)
            return False
        return True
