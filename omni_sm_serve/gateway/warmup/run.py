"""The steps between an engine that answers and a /ping that says 200."""

import time

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.concurrency import on_disk
from omni_sm_serve.errors import BadRequestError, StartupError
from omni_sm_serve.gateway.lora.select import Selector
from omni_sm_serve.gateway.upstream.client import FactKeeper
from omni_sm_serve.gateway.warmup.precompile import Allowance, Compiler
from omni_sm_serve.gateway.warmup.runner import Sampler
from omni_sm_serve.gateway.warmup.verify_adapters import Proofs
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.routes import EDITS, IMAGES, Route


class Warmup:
    def __init__(
        self, selector: Selector, keeper: FactKeeper, sampler: Sampler, proofs: Proofs, compiler: Compiler
    ) -> None:
        self._keeper = keeper
        self._selector = selector
        self._registry = selector.registry
        self._configured = selector.settings.warmup
        self._sampler = sampler
        self._proofs = proofs
        self._compiler = compiler

    async def run(self) -> None:
        started = time.monotonic()
        adapters = await self._place_adapters()
        await self._run_requests()
        self._check_default_applies()
        if not self._can_be_chosen(adapters) or not self._proofs.need_trials:
            adapters = []
        if self._configured == ():
            return
        try:
            await self._compiler.warm(adapters)
        except BadRequestError as error:
            raise StartupError(str(error)) from None
        seconds = round(time.monotonic() - started, 1)
        log.info("Warm-up took %s s.", seconds, extra={"fields": {"warmup_seconds": seconds}})

    async def _place_adapters(self) -> list[Adapter]:
        """Returns the sound ones. Those for which no time is left are placed at their first request."""
        allowance, route = Allowance(), self._sampler.main_route
        can_apply = route is None or self._selector.obstacle(route) is None
        sound = []
        for adapter in await on_disk(self._registry.all_current):
            try:
                self._selector.check_files(adapter)
                if can_apply:
                    await self._keeper.load_adapter(adapter)
                if can_apply and allowance.remains:
                    await self._proofs.place(adapter)
            except BadRequestError as error:
                await on_disk(self._registry.give_up, adapter.name, error)
            else:
                sound.append(adapter)
        return sound

    async def _run_requests(self) -> None:
        sampler = self._sampler
        if self._configured is None and sampler.main_route:
            await sampler.find(sampler.main_route)
        for configured in self._configured or ():
            call = await sampler.run_configured(configured)
            takes_adapters = call.route.renders and not self._selector.obstacle(call.route)
            if takes_adapters and sampler.sample is None:
                await sampler.adopt(call, configured.body)
            elif self._may_get_a_graph(call.route):
                await sampler.repeat_briefly(call, configured.body)

    def _may_get_a_graph(self, route: Route) -> bool:
        """A CUDA graph is captured in the second render of its size."""
        return route in (IMAGES, EDITS) and self._selector.facts.profile.lora_way == "fused"

    def _obstacle(self) -> str | None:
        """Why this model takes no adapter, if that is known."""
        route = self._sampler.main_route
        if self._sampler.sample:
            route = self._sampler.sample.route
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
                self._selector.choice(adapter)
        except BadRequestError as error:
            log.warning("Requests for an adapter will be refused. %s", error)
            return False
        return True
