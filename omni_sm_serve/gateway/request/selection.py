"""Reading a request's choice of adapter, in any of its spellings, and writing it the way the engine needs."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl

from omni_sm_serve.adapters.files import Adapter
from omni_sm_serve.adapters.registry import Registry
from omni_sm_serve.errors import BadRequestError, NotFoundError, quoted
from omni_sm_serve.gateway.request import strays
from omni_sm_serve.profile import EngineProfile
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.attributes import Attributes
from omni_sm_serve.protocol.routes import INVOCATIONS, Lora, Route
from omni_sm_serve.protocol.values import Fields, Repeated, each
from omni_sm_serve.settings import Settings

ADAPTER_HEADER = b"x-amzn-sagemaker-adapter-identifier"

# The engine's own spellings.
_NAME_KEYS = ("name", "lora_name", "adapter")
_PATH_KEYS = ("local_path", "path", "lora_path", "lora_local_path")
_SCALE_KEYS = ("scale", "lora_scale")
# The engine reads `lora` in some of these and ignores it in the rest. A caller means the same by all.
_CONTAINERS = ("extra_body", "sampling_params", "extra_params", "extra_args", "session", "items")
_MENTIONING = frozenset({"lora", "model", *_CONTAINERS, *strays.KEYS})


@dataclass(frozen=True)
class Choice:
    adapter: Adapter
    scale: float = 1.0
    # Told to the engine by name in `model`, and not as a `lora` object.
    by_name: bool = False

    def write(self, fields: Fields) -> None:
        adapter = self.adapter
        if self.by_name:
            fields["model"] = adapter.name
        else:
            fields["lora"] = {"name": adapter.name, "path": adapter.path, "int_id": adapter.id, "scale": self.scale}


@dataclass
class Selector:
    registry: Registry
    settings: Settings
    profile: EngineProfile = field(default_factory=EngineProfile)
    # From the engine's /v1/models: the base model's names, and adapters that an autoregressive stage has loaded.
    base_names: list[str] = field(default_factory=list)
    engine_adapters: set[str] = field(default_factory=set)

    def choose(
        self, route: Route, fields: Fields, attributes: Attributes, header: str | None, so_far: Choice | None
    ) -> Choice | None:
        """Takes every mention of an adapter out of the fields. `so_far` is what a socket's earlier messages chose."""
        mentions: list[Any] = list(filter(None, (attributes.adapter, header)))
        unread = strays.among(attributes.others) if attributes.others else []
        judged = route.lora is not Lora.NEVER or not route.any_body  # an added route may well read stray keys
        if not _MENTIONING.isdisjoint(fields):
            for holder in _holders(fields):
                self._check_json_text(holder, refused=strays.KEYS if judged else ("lora",))
                mentions += _take_lora(holder)
                unread += strays.find(holder)
            mentions += self._take_model(route, fields)
        choice = self._resolve(route, mentions, attributes.adapter_scale, unread)
        if unread and judged:
            used = choice if mentions else so_far or choice
            names, scale = (self._names_of(used.adapter), used.scale) if used else ([], 0)
            strays.check(unread, names, scale, lora_is_on=self.settings.enable_lora)
        return choice

    def _names_of(self, adapter: Adapter) -> list[str]:
        registered = (name for name, known in self.registry.named.items() if known.path == adapter.path)
        return [adapter.name, adapter.path, *registered]

    def _check_json_text(self, holder: Fields, refused: tuple[str, ...]) -> None:
        lora_is_on = self.settings.enable_lora
        for name, inner in _contents(holder):
            if isinstance(inner, str) and strays.in_json_text(inner, lora_is_on=lora_is_on).intersection(refused):
                raise BadRequestError(f"{name} must be an object, not JSON text.", param=name)

    def _resolve(
        self, route: Route, mentions: list[Any], scale: str | None, unread: list[strays.Stray]
    ) -> Choice | None:
        scales = {_scale(scale)} if scale else set()
        default = self.registry.default
        if not mentions and not scales and (default is None or self.obstacle(route)):
            return None
        if obstacle := self.obstacle(route):
            cure = "Add route= to the custom attributes." if route is INVOCATIONS else "Send the request without one."
            raise BadRequestError(f"{obstacle} {cure}", param="lora")
        adapters = [adapter for mention in mentions for adapter in self._read(mention, scales, unread)]
        if not adapters:
            if default is None:
                raise BadRequestError("A scale is given but no adapter. Name one.", param="lora")
            adapters = [self.registry.current(default)]
        adapter = adapters[0]
        if other := next((other for other in adapters if other.path != adapter.path), None):
            raise BadRequestError(
                f"The request chooses two adapters, {quoted(adapter.name)} in {adapter.path} and "
                f"{quoted(other.name)} in {other.path}. Choose one.",
                param="lora",
            )
        if len(scales) > 1:
            raise BadRequestError(f"The request gives the adapter several scales: {sorted(scales)}.", param="lora")
        is_default = default is not None and adapter.path == default.path
        return self.choice(adapter, scales.pop() if scales else self.registry.default_scale if is_default else 1.0)

    def check_query(self, query: bytes) -> None:
        for name, value in parse_qsl(query.decode("latin-1")):
            if name in ("lora", "adapter") or (name == "model" and self.registry.knows(value)):
                raise BadRequestError("The engine ignores an adapter in the query string. Name it in the body.")

    def default_choice(self) -> Choice | None:
        default = self.registry.default
        return Choice(self.registry.current(default), self.registry.default_scale) if default else None

    def choice(self, adapter: Adapter, scale: float = 1.0) -> Choice:
        if self.profile.kind != "autoregressive":
            return Choice(adapter, scale)
        known = self.registry.named.get(adapter.name)
        if adapter.name not in self.engine_adapters or (known and known.id != adapter.id):
            raise BadRequestError(
                f"The engine has not loaded the adapter {quoted(adapter.name)} as it is now. An autoregressive model "
                "takes only adapters registered by name, and only on vLLM-Omni 0.28.",
                param="lora",
            )
        if scale != 1:
            raise BadRequestError("An autoregressive model cannot scale an adapter. Leave the scale out.", param="lora")
        return Choice(adapter, by_name=True)

    def obstacle(self, route: Route) -> str | None:
        """Why the engine would ignore an adapter on this route, if it would."""
        kind = self.profile.kind
        if "distill" in (self.profile.lora_backend, self.settings.lora_backend):
            return "With the distill backend the engine fuses its LoRA at start-up and ignores all others."
        if kind == "unknown" and route.lora in (Lora.MODEL, Lora.EITHER):
            return (
                f"An adapter on {route.path} needs to know the kind of model. Start the engine with "
                "--middleware omni_sm_serve.engine.reporter.ProfileReporter."
            )
        takes = {
            "autoregressive": (Lora.MODEL, Lora.EITHER),
            "diffusion": (Lora.FIELD, Lora.EITHER),
        }.get(kind, (Lora.FIELD,))
        return None if route.lora in takes else f"The engine would ignore an adapter on {route.path} with this model."

    def _take_model(self, route: Route, fields: Fields) -> Iterator[str]:
        for holder in (fields, *map(fields.get, ("extra_body", "session", "sampling_params"))):
            if not isinstance(holder, dict) or "model" not in holder:
                continue
            for name in each(holder["model"]):
                if not isinstance(name, str) or name in self.base_names:
                    continue
                if name == "" or self.registry.knows(name):  # SageMaker's OpenAI path may send it empty
                    holder.pop("model", None)
                    yield from filter(None, [name])
                elif self._could_mean_adapter(route, name):
                    known = ", ".join([*self.base_names, *sorted(self.registry.named)])
                    raise NotFoundError(f"Unknown model or adapter {quoted(name)}. Known: {known}", param="model")

    def _could_mean_adapter(self, route: Route, name: str) -> bool:
        """Diffusion chat takes any `model`, so a misspelled adapter would get the base model."""
        selectable = self.settings.enable_lora and route.lora is not Lora.NEVER
        return selectable and bool(self.base_names) and name not in self.engine_adapters

    def _read(self, mention: Any, scales: set[float], unread: list[strays.Stray]) -> Iterator[Adapter]:
        if isinstance(mention, str) and mention.lstrip().startswith("{"):
            mention = jsoncodec.decode(mention.encode(), "lora")
        if isinstance(mention, str):
            mention = {"name": mention}
        if not isinstance(mention, dict):
            raise _malformed()
        names, paths = ([mention[key] for key in keys if mention.get(key)] for keys in (_NAME_KEYS, _PATH_KEYS))
        given = [_scale(mention[key]) for key in _SCALE_KEYS if mention.get(key) is not None]
        only_scale = given and mention.keys() <= set(_SCALE_KEYS)
        if not (names or paths or only_scale) or not all(isinstance(text, str) for text in names + paths):
            raise _malformed()
        unread += strays.find(mention, strays.INNER_KEYS)
        scales.update(given)
        for path in paths:
            yield self.registry.by_path(names[0][:128] if names else "unnamed", path)
        for name in names:
            if not paths or name in self.registry.named:  # beside a path, an unknown name is only a label
                yield self.registry.by_name(name)


def _holders(fields: Fields) -> Iterator[Fields]:
    """The body, and each object in it where a caller might choose an adapter."""
    yield fields
    for _, inner in _contents(fields):
        if isinstance(inner, dict):
            yield from _holders(inner)


def _contents(holder: Fields) -> Iterator[tuple[str, Any]]:
    """Each value in the holder's containers, with its container's name."""
    return ((name, inner) for name in _CONTAINERS if name in holder for inner in each(holder[name]))


def _take_lora(holder: Fields) -> list[Any]:
    value = holder.pop("lora", None)
    return [item for item in (value if isinstance(value, Repeated) else [value]) if item not in (None, "")]


def _scale(value: Any) -> float:
    try:
        scale = float(value)
    except (TypeError, ValueError, OverflowError):
        scale = math.nan
    if isinstance(value, bool) or not math.isfinite(scale):
        raise BadRequestError(f"An adapter's scale must be a number, not {quoted(value)}.", param="lora")
    return scale


def _malformed() -> BadRequestError:
    return BadRequestError(f"lora must name one adapter: {strays.EXAMPLE}.", param="lora")
