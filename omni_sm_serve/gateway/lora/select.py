"""Resolves what a request says about adapters to one adapter or stack, and writes that as the engine needs it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import parse_qsl

from omni_sm_serve.adapters.fallback_checks import MAX_RANK
from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.adapters.registry import Registry
from omni_sm_serve.adapters.stack import stack_of
from omni_sm_serve.concurrency import gather_or_cancel, on_disk
from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadRequestError, NotFoundError, quoted
from omni_sm_serve.gateway.lora import ignored_keys, parse
from omni_sm_serve.gateway.lora.cache import AdapterCache
from omni_sm_serve.gateway.lora.parse import LoraReference
from omni_sm_serve.gateway.lora.versions import Wanted
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.attributes import Attributes
from omni_sm_serve.protocol.fields import Nest, holders, names_where, nested_values
from omni_sm_serve.protocol.routes import INVOCATIONS, Lora, Route
from omni_sm_serve.protocol.values import Fields, each
from omni_sm_serve.settings import Settings

ADAPTER_HEADER = b"x-amzn-sagemaker-adapter-identifier"
_MAY_NAME_MODEL = names_where(lambda row: row.nest in (Nest.UNPACKED, Nest.REQUEST))


@dataclass(frozen=True)
class SelectedAdapter:
    adapter: Adapter
    scale: float = 1.0
    # Whether the engine gets its name in `model`, rather than a `lora` object.
    by_name: bool = False

    @property
    def version(self) -> str | None:
        """Returns the version of an adapter from OMNI_SM_ADAPTERS. A stack has one for each member, or else "-"."""
        versions = [part.version for part in self.adapter.parts]
        return "+".join(version or "-" for version in versions) if any(versions) else None

    def written_into(self, fields: Fields) -> Fields:
        adapter = self.adapter
        if self.by_name:
            return {**fields, "model": adapter.name}
        lora = {"name": adapter.name, "path": adapter.path, "int_id": adapter.id, "scale": self.scale}
        return {**fields, "lora": lora}


@dataclass(frozen=True)
class AdapterRequest:
    """Holds all that one request says about adapters, before any file is read."""

    singles: list[LoraReference]
    stacks: list[list[LoraReference]]
    scale: float | None
    # Keys that nothing reads. They must agree with the adapter that is selected.
    unread: list[ignored_keys.IgnoredKey]

    @property
    def names_any(self) -> bool:
        return bool(self.singles or self.stacks)


@dataclass
class Selector:
    """Decides which adapter a request gets, and refuses one that the engine would ignore."""

    registry: Registry
    settings: Settings
    facts: EngineFacts
    cache: AdapterCache | None = None
    # The adapters of OMNI_SM_ADAPTERS that one request names, in that request's own copy of the selector.
    _fetched: dict[str, Adapter | None] = field(default_factory=dict)

    @property
    def is_distilled(self) -> bool:
        return "distill" in (self.facts.profile.lora_backend, self.settings.lora_backend)

    def take_adapter_request(
        self, route: Route, fields: Fields, attributes: Attributes, header: str | None
    ) -> AdapterRequest | None:
        """Removes every reference to an adapter from the fields. Returns None if there is nothing to resolve."""
        values: list[Any] = list(filter(None, (attributes.adapter, header)))
        unread = ignored_keys.among(attributes.others) if attributes.others else []
        checks_keys = route.lora is not Lora.NEVER or not route.any_body  # an extra route may read such keys
        if not parse.KEYS.isdisjoint(fields):
            for holder in holders(fields):
                self._check_json_text(holder, refused=ignored_keys.KEYS if checks_keys else ("lora",))
                values += parse.take_lora(holder)
                unread += ignored_keys.find(holder)
            values += self._take_model(route, fields)
        scale = parse.read_scale(attributes.adapter_scale) if attributes.adapter_scale else None
        if not checks_keys:
            unread = []
        if not values and scale is None:
            return AdapterRequest([], [], None, unread) if unread or self._takes_default(route) else None
        if obstacle := self.obstacle(route):
            cure = "Add route= to the custom attributes." if route is INVOCATIONS else "Send the request without one."
            raise BadRequestError(f"{obstacle} {cure}", param="lora")
        singles, stacks = parse.read_references(values)
        return AdapterRequest(
            singles, stacks, scale, unread + [key for reference in singles for key in reference.unread]
        )

    async def resolve(
        self,
        route: Route,
        requested: AdapterRequest,
        so_far: SelectedAdapter | None,
        tenant: str | None,
        work: Work | None,
    ) -> SelectedAdapter | None:
        """Returns the adapter to use, or None for the base model. `so_far` is what a socket has already selected."""
        selected, own = None, replace(self, _fetched=await self._fetch(requested, tenant, work))
        if requested.stacks:
            selected = SelectedAdapter(await on_disk(own._one_stack, requested))
        elif requested.singles or requested.scale is not None or self._takes_default(route):
            selected = self.select(*await on_disk(own._one_adapter, requested.singles, requested.scale))
        self._check_ignored_keys(requested.unread, selected if requested.names_any else so_far or selected)
        return selected

    async def _fetch(
        self, requested: AdapterRequest, tenant: str | None, work: Work | None
    ) -> dict[str, Adapter | None]:
        """Looks each name up in OMNI_SM_ADAPTERS. A tenant's own comes before the model's, and a common one after."""
        if self.cache is None:
            return {}
        references = [*requested.singles, *(member for stack in requested.stacks for member in stack)]
        names = {name for reference in references if not reference.paths for name in reference.names}
        if len(names) > limits.STACKED_ADAPTERS:
            raise BadRequestError(f"The request names more than {limits.STACKED_ADAPTERS} adapters.", param="lora")
        wanted = (Wanted(name, tenant, only_own=self.registry.knows(name)) for name in names)
        return dict(zip(names, await gather_or_cancel(self.cache.get(it, work) for it in wanted), strict=True))

    def _check_ignored_keys(self, unread: list[ignored_keys.IgnoredKey], used: SelectedAdapter | None) -> None:
        if unread:
            names = [name for part in used.adapter.parts for name in self._names_of(part)] if used else []
            ignored_keys.check(unread, names, used.scale if used else 0, lora_is_on=self.settings.enable_lora)

    def _one_stack(self, requested: AdapterRequest) -> Adapter:
        way = self.facts.profile.lora_way
        if way == "engine":
            raise BadRequestError(
                f"A stack of adapters needs the plugin, but {self.facts.profile.lora_way_reason}.", param="lora"
            )
        if requested.scale is not None:
            raise BadRequestError("In a stack, give each adapter its own scale, and no adapter_scale.", param="lora")
        stack, *others = (stack_of([self._member(reference) for reference in listed]) for listed in requested.stacks)
        if requested.singles or any(other.id != stack.id for other in others):
            raise BadRequestError(
                f"The request chooses the stack {quoted(stack.name)}, and another adapter or scale besides. List all "
                "in one lora.",
                param="lora",
            )
        if way == "layers" and stack.rank > MAX_RANK:
            raise BadRequestError(
                f"The stack's ranks add up to {stack.rank}, and the engine's LoRA layers take {MAX_RANK}. They are in "
                f"use because {self.facts.profile.lora_way_reason}.",
                param="lora",
            )
        return stack

    def _member(self, reference: LoraReference) -> tuple[Adapter, float]:
        selected = self.select(*self._one_adapter([reference], None))
        self._check_ignored_keys(reference.unread, selected)
        return selected.adapter, selected.scale

    def _takes_default(self, route: Route) -> bool:
        return self.registry.default is not None and not self.obstacle(route)

    def _names_of(self, adapter: Adapter) -> list[str]:
        registered = (name for name, known in self.registry.named.copy().items() if known.path == adapter.path)
        return [adapter.name, adapter.path, *registered]

    def _check_json_text(self, holder: Fields, refused: tuple[str, ...]) -> None:
        lora_is_on = self.settings.enable_lora
        for name, inner in nested_values(holder):
            if isinstance(inner, str) and ignored_keys.in_json_text(inner, lora_is_on=lora_is_on).intersection(refused):
                raise BadRequestError(f"{name} must be an object, not JSON text.", param=name)

    def _one_adapter(self, references: list[LoraReference], scale: float | None) -> tuple[Adapter, float]:
        """Returns the adapter and the scale that all the references agree on. Raises if they disagree."""
        default = self.registry.default
        scales = {given for reference in references for given in reference.scales}
        if scale is not None:
            scales.add(scale)
        adapters = [adapter for reference in references for adapter in self._look_up(reference)]
        if not adapters:
            if default is None:
                raise BadRequestError("A scale is given but no adapter. Name one.", param="lora")
            adapters = [self.registry.current(default)]
        adapter = adapters[0]
        if other := next((other for other in adapters if other.path != adapter.path), None):
            raise BadRequestError(
                f"The request chooses two adapters, {quoted(adapter.name)} in {adapter.source} and "
                f"{quoted(other.name)} in {other.source}. Choose one, or stack them as a list.",
                param="lora",
            )
        if len(scales) > 1:
            raise BadRequestError(f"The request gives the adapter several scales: {sorted(scales)}.", param="lora")
        if scales:
            return adapter, scales.pop()
        return adapter, self.registry.default_scale if default and adapter.path == default.path else 1.0

    def check_query(self, query: bytes) -> None:
        for name, value in parse_qsl(query.decode("latin-1")):
            if name in ("lora", "adapter") or (name == "model" and self.registry.knows(value)):
                raise BadRequestError("The engine ignores an adapter in the query string. Name it in the body.")

    def is_default(self, selected: SelectedAdapter) -> bool:
        default = self.registry.default
        return default is not None and (selected.adapter.path, selected.scale) == (
            default.path,
            self.registry.default_scale,
        )

    def check_files(self, adapter: Adapter) -> None:
        profile = self.facts.profile
        adapter.check(profile.lora_way, "" if profile.kind == "autoregressive" else profile.lora_way_reason)

    def select(self, adapter: Adapter, scale: float = 1.0) -> SelectedAdapter:
        self.check_files(adapter)
        if self.facts.profile.kind != "autoregressive":
            return SelectedAdapter(adapter, scale)
        known = self.registry.named.get(adapter.name)
        if adapter.name not in self.facts.loaded_adapters or (known and known.id != adapter.id):
            raise BadRequestError(
                f"The engine has not loaded the adapter {quoted(adapter.name)} with its current files. An "
                "autoregressive model takes only adapters registered by name, and only on vLLM-Omni 0.28.",
                param="lora",
            )
        if scale != 1:
            raise BadRequestError("An autoregressive model cannot scale an adapter. Leave the scale out.", param="lora")
        return SelectedAdapter(adapter, by_name=True)

    def obstacle(self, route: Route) -> str | None:
        """Returns why the engine would ignore an adapter on this route, or None if it would use it."""
        kind = self.facts.profile.kind
        if self.is_distilled and self.facts.profile.lora_way == "engine":
            return (
                "Beside the adapter of the distill backend, the engine ignores all others. The plugin, which takes "
                f"them, is not in use because {self.facts.profile.lora_way_reason}."
            )
        if kind == "unknown" and route.lora in (Lora.MODEL, Lora.EITHER):
            return (
                f"To use an adapter on {route.path}, the gateway must know the kind of model. Start the engine with "
                "--middleware omni_sm_serve.engine.reporter.ProfileReporter."
            )
        if kind == "autoregressive" and not self.facts.profile.takes_named_adapters:
            return (
                "This model takes no adapters. An autoregressive model takes them only on vLLM-Omni 0.28, with "
                "SM_VLLM_ENABLE_LORA=true, and if the engine has LoRA support for its class."
            )
        takes = {
            "autoregressive": (Lora.MODEL, Lora.EITHER),
            "diffusion": (Lora.FIELD, Lora.EITHER),
        }.get(kind, (Lora.FIELD,))
        return None if route.lora in takes else f"The engine would ignore an adapter on {route.path} with this model."

    def _take_model(self, route: Route, fields: Fields) -> Iterator[str]:
        """Removes and yields each `model` that names an adapter. Raises for a name that is certainly unknown."""
        for holder in (fields, *map(fields.get, _MAY_NAME_MODEL)):
            if not isinstance(holder, dict) or "model" not in holder:
                continue
            for name in each(holder["model"]):
                if not isinstance(name, str) or name in self.facts.base_names:
                    continue
                # SageMaker's OpenAI path may send it empty.
                if name == "" or self.registry.knows(name) or (self.cache and self._could_mean_adapter(route, name)):
                    holder.pop("model", None)
                    yield from filter(None, [name])
                elif self._could_mean_adapter(route, name):
                    known = f"The model is {', '.join(self.facts.base_names)}. {self.registry.hint_for(name)}"
                    raise NotFoundError(f"Unknown model or adapter {quoted(name)}. {known}", param="model")
                elif route.lora is Lora.FIELD and holder is fields and self.facts.profile.abilities.outputs:
                    raise BadRequestError(  # the engine refuses it too, but hides a name that is a path
                        f"Unknown model {quoted(name)}. Leave model out, or use: {', '.join(self.facts.base_names)}",
                        param="model",
                    )

    def _could_mean_adapter(self, route: Route, name: str) -> bool:
        """Returns whether an unknown `model` may be a misspelled adapter.

        Diffusion chat accepts any `model`, so the request would silently get the base model.
        """
        selectable = self.settings.enable_lora and route.lora is not Lora.NEVER
        return selectable and bool(self.facts.base_names) and name not in self.facts.loaded_adapters

    def _look_up(self, reference: LoraReference) -> Iterator[Adapter]:
        for path in reference.paths:
            yield self.registry.by_path(reference.names[0][:128] if reference.names else "unnamed", path)
        for name in reference.names:
            if not reference.paths or name in self.registry.named:  # beside a path, an unknown name is only a label
                yield self._fetched.get(name) or self.registry.by_name(name)
