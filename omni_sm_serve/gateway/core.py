"""Builds and connects the components that the HTTP and WebSocket apps share."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

from starlette.types import ASGIApp

from omni_sm_serve import plugin_api
from omni_sm_serve.adapters.library import Library
from omni_sm_serve.adapters.registry import Registry
from omni_sm_serve.concurrency import on_disk, on_heartbeat
from omni_sm_serve.errors import BadRequestError, StartupError
from omni_sm_serve.gateway.auth import ApiKeys
from omni_sm_serve.gateway.jobs.engine_jobs import EngineJobs
from omni_sm_serve.gateway.jobs.heartbeats import Heartbeats
from omni_sm_serve.gateway.jobs.runner import JobRunner
from omni_sm_serve.gateway.jobs.stored_jobs import Jobs
from omni_sm_serve.gateway.links import Links
from omni_sm_serve.gateway.lora.cache import AdapterCache
from omni_sm_serve.gateway.lora.select import Selector
from omni_sm_serve.gateway.metrics.embedded import EmbeddedMetrics
from omni_sm_serve.gateway.metrics.prometheus import Metrics
from omni_sm_serve.gateway.queue.admission import Admission
from omni_sm_serve.gateway.queue.backlog import Backlog
from omni_sm_serve.gateway.queue.budget import BodyBudget
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.gateway.request import languages, model_support
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.media.s3_objects import S3Media
from omni_sm_serve.gateway.request.pipeline import Pipeline
from omni_sm_serve.gateway.upstream.client import EngineClient, FactLoader
from omni_sm_serve.gateway.upstream.health import Health
from omni_sm_serve.gateway.usage.clock import EngineClock
from omni_sm_serve.gateway.voices.stored_voices import Voices
from omni_sm_serve.gateway.warmup.precompile import Precompiler
from omni_sm_serve.gateway.warmup.run import Warmup
from omni_sm_serve.gateway.warmup.runner import WarmupRunner
from omni_sm_serve.gateway.warmup.verify_adapters import AdapterVerifier
from omni_sm_serve.hooks import Hooks
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.cloudwatch import QUEUE_WAIT
from omni_sm_serve.protocol.routes import SPEECH, VIDEO_JOBS, VOICES, route_table
from omni_sm_serve.settings import Settings
from omni_sm_serve.store.async_store import AsyncStore
from omni_sm_serve.store.directory import Directory


class Core:
    """Holds the gateway's shared components, and prepares them each time the engine comes up."""

    def __init__(self, app: ASGIApp, settings: Settings, busy: Callable[[], bool] | None, scratch: Path) -> None:
        """`scratch` is a directory for the cache of adapters and, if none is set, for a store that ends with it."""
        self.settings = settings
        self.table = route_table(settings)
        self.hooks = Hooks.load(settings)
        self.engine = EngineClient(app, ApiKeys(settings.api_keys))
        self.fact_loader = FactLoader(self.engine)
        self.facts = self.fact_loader.facts
        self.in_flight = InFlight()
        self.s3_media = S3Media(settings)
        self.registry = Registry(settings)
        self.adapter_cache = self._open_adapters(scratch / "adapters")
        self.selector = Selector(self.registry, settings, self.facts, self.adapter_cache)
        self.pipeline = Pipeline(settings, self.facts, self.selector, self.s3_media, self.hooks)
        self.health = Health(self.engine, self.in_flight, self._prepare_engine, busy)
        self.metrics = Metrics()
        self.cloudwatch = EmbeddedMetrics(settings.endpoint_name, lambda: self.health.phase == "ready")
        self.engine_jobs = EngineJobs(self.engine, self.facts, self.cloudwatch, settings.max_queue)
        self.clock = EngineClock(self.facts)
        self.backlog = Backlog(settings.max_queue)
        self.budget = BodyBudget(settings.max_body_bytes)
        # Records have their own, as they would otherwise wait for the bytes that their bodies hold until they are done.
        self.record_budget = BodyBudget(settings.max_body_bytes, bodies=2)
        self.adapter_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.spare_pieces = asyncio.Semaphore(limits.SPARE_PIECES)
        self.admission: Admission | None = None
        self.store = AsyncStore(settings.store or _new_store(scratch / "store"), settings.max_body_bytes)
        self.links = Links(self.store) if settings.can_link else None
        self.voices = Voices(self.store, self.engine, self.in_flight)
        heartbeats = Heartbeats(
            self.store.in_threads(on_heartbeat),
            lambda: bool(settings.store) and not model_support.route_obstacle(VIDEO_JOBS, self.facts.profile),
        )
        self.job_runner = JobRunner(Jobs(self.store, heartbeats, settings.video_seconds), self, settings.max_queue)
        self._reset_engine_state()

    def _open_adapters(self, folder: Path) -> AdapterCache | None:
        if not self.settings.adapters:
            return None
        library, cap = Library(self.settings.adapters), int(self.settings.adapter_cache_gb * 2**30)
        library.check()
        return AdapterCache(library, folder.resolve(), cap, self.registry.inspect_copy, self.in_flight)

    def voices_of(self, call: Call) -> Voices | None:
        """Returns the stored voices, unless the engine keeps this caller's."""
        return self.voices if call.tenant or self.settings.store else None

    def check_tenant(self, call: Call) -> None:
        if self.settings.require_tenant and not call.tenant:
            raise BadRequestError(
                "Name a tenant (OMNI_SM_REQUIRE_TENANT): the attribute tenant=acme, or ?tenant=acme on a socket.",
                param="tenant",
            )

    async def run_upkeep(self) -> None:
        """Removes what has expired in the store, writes heartbeats and prints metrics, until it is cancelled."""
        measuring = (self.cloudwatch, self.engine_jobs) if self.settings.endpoint_name else ()
        await asyncio.gather(*(part.run_upkeep() for part in (self.job_runner, self.links, *measuring) if part))

    async def check_ready(self) -> None:
        """Raises the error for the current phase unless the server is ready."""
        if self.health.phase != "ready":
            await self.health.wait_for_first_probe(1.0)
        if self.health.phase != "ready":
            raise self.health.refusal()

    def _reset_engine_state(self) -> None:
        """Forgets which adapters were verified and compiled, as a restarted engine has lost that work."""
        self.runner = WarmupRunner(self.settings, self.table, self.facts, self.pipeline, self.engine)
        self.verifier = AdapterVerifier(self.selector, self.runner, self.engine, self.in_flight, self.backlog)
        self.precompiler = Precompiler(self.facts, self.runner, self.verifier)

    def _note_queue_wait(self, seconds: float) -> None:
        self.metrics.queue_wait.observe(seconds)
        self.cloudwatch.add_time(QUEUE_WAIT, seconds)

    def _check_guards(self, missing: tuple[str, ...]) -> None:
        setting = plugin_api.MISSING_GUARDS_SETTING
        if missing and not self.settings.allow_missing_guards:
            raise StartupError(f"This model needs a guard. {' '.join(missing)} {setting}=true accepts the risk.")
        for sentence in missing:
            log.warning("%s The server starts all the same, as %s is true.", sentence, setting)

    async def _prepare_engine(self) -> None:
        """Reads the engine's facts, sets up the queue and the store, and runs the warm-up."""
        await self.fact_loader.load()
        profile, registry = self.facts.profile, self.registry
        self._check_guards(profile.missing_guards)
        if self.selector.is_distilled and profile.kind == "autoregressive":
            raise StartupError("SM_VLLM_LORA_BACKEND=distill cannot be used. Only a diffusion model takes it.")
        if profile.lora_path and profile.lora_backend == "peft" and not registry.default:
            plugin_reads = profile.lora_way != "engine"
            await on_disk(registry.set_default, profile.lora_path, profile.lora_scale, plugin_reads=plugin_reads)
        self.admission = Admission.for_engine(profile, self.settings, self.backlog, self._note_queue_wait)
        log.info("The engine is up.", extra={"fields": {"engine": profile, "adapters": sorted(registry.named)}})
        if (self.settings.enable_lora or registry.default) and profile.kind != "autoregressive":
            log.info(plugin_api.describe(profile.lora_way, profile.lora_way_reason))
        if profile.main_route == SPEECH.path:
            await on_disk(languages.table)
        self.voices.forget_engine()
        if self.settings.store:
            await self.store.check()
            if not model_support.route_obstacle(VOICES, profile):
                await self.voices.in_engine(None)
        self._reset_engine_state()
        await Warmup(self.selector, self.fact_loader, self.runner, self.verifier, self.precompiler).run()
        self.cloudwatch.open_work.take_mean()  # so that the time spent loading does not count as idle


def _new_store(folder: Path) -> str:
    (store := Directory(str(folder))).create()
    return store.location
