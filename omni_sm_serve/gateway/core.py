"""The parts that the HTTP and WebSocket doors share, wired together."""

from collections.abc import Callable

from starlette.types import ASGIApp

from omni_sm_serve import fusing
from omni_sm_serve.adapters.registry import Registry
from omni_sm_serve.gateway.handlers.videos import VideoJobs
from omni_sm_serve.gateway.metrics import Metrics
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.work import Workload
from omni_sm_serve.gateway.request.guards import Guards
from omni_sm_serve.gateway.request.offload import on_disk
from omni_sm_serve.gateway.request.pipeline import Pipeline
from omni_sm_serve.gateway.request.s3_media import Store
from omni_sm_serve.gateway.request.selection import Selector
from omni_sm_serve.gateway.upstream.auth import ApiKeys
from omni_sm_serve.gateway.upstream.health import Health
from omni_sm_serve.gateway.upstream.inner import Inner
from omni_sm_serve.gateway.upstream.warmup import Warmup
from omni_sm_serve.logs import log
from omni_sm_serve.protocol.routes import route_table
from omni_sm_serve.settings import Settings


class Core:
    def __init__(self, app: ASGIApp, settings: Settings, busy: Callable[[], bool] | None) -> None:
        self.settings = settings
        self.table = route_table(settings)
        self.inner = Inner(app, ApiKeys(settings.api_keys))
        self.selector = Selector(Registry(settings), settings)
        self.store = Store(settings)
        self.pipeline = Pipeline(self.selector, Guards(settings), self.store)
        self.workload = Workload()
        self.health = Health(self.inner, self.workload, self._meet_engine, busy)
        self.jobs = VideoJobs(self.inner, settings.max_queue)
        self.metrics = Metrics()
        self.backlog = Backlog.for_settings(settings)
        self.admission: Admission | None = None
        self.warmup = self._new_warmup()

    async def admit_caller(self) -> None:
        if self.health.phase != "ready":
            await self.health.settle(1.0)
        if self.health.phase != "ready":
            raise self.health.refusal()

    def _new_warmup(self) -> Warmup:
        return Warmup(self.settings, self.table, self.selector, self.pipeline, self.inner, self.workload)

    async def _meet_engine(self) -> None:
        selector, registry = self.selector, self.selector.registry
        selector.profile = profile = await self.inner.profile()
        cards = await self.inner.models()
        selector.base_names = [card["id"] for card in cards if not card.get("parent")]
        selector.engine_adapters = {card["id"] for card in cards if card.get("parent")}
        if profile.lora_path and profile.lora_backend == "peft" and not registry.default:
            plugin_reads = profile.lora_way != "engine"
            await on_disk(registry.set_default, profile.lora_path, profile.lora_scale, plugin_reads=plugin_reads)
        self.admission = Admission.for_engine(profile, self.settings, self.backlog)
        log.info("The engine is up.", extra={"fields": {"engine": profile, "adapters": sorted(registry.named)}})
        if self.settings.enable_lora or registry.default:
            log.info(fusing.describe(profile.lora_way, profile.lora_way_reason))
        self.warmup = self._new_warmup()
        await self.warmup.run()
