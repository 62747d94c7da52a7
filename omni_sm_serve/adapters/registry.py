"""Keeps the adapters that callers can select, by name and by path."""

import contextlib
import difflib
import os
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from omni_sm_serve.adapters.files import cache_id, resolved, unused_files
from omni_sm_serve.adapters.inspection import Adapter, inspect_adapter
from omni_sm_serve.adapters.layers import ModelLayers
from omni_sm_serve.adapters.library import TENANTS
from omni_sm_serve.errors import BadRequestError, ForbiddenError, NotFoundError, StartupError, quoted
from omni_sm_serve.logs import log
from omni_sm_serve.settings import Settings, inside

_MOST_LISTED = 10


class Registry:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._roots = settings.adapter_roots
        # A path must not reach round the tenants' names.
        self._closed = (Path(settings.adapters, TENANTS).resolve(),) if settings.adapters else ()
        self._by_path: dict[str, Adapter] = {}
        self.named: dict[str, Adapter] = {}
        # Bare files in adapters/ that cannot be used. A request for one is told why.
        self._rejected: dict[str, str] = {}
        self.default: Adapter | None = None
        self.default_scale = 1.0
        if settings.enable_lora:
            self._discover()
        elif settings.lora_modules:
            log.warning("SM_VLLM_LORA_MODULES has no effect without SM_VLLM_ENABLE_LORA=true.")
        if settings.lora_backend == "peft" and settings.lora_paths:
            self.set_default(settings.lora_paths[0], settings.lora_scale)

    def _discover(self) -> None:
        sources = self._settings.adapter_sources
        for name, path in sources.items():
            try:
                self.named[name] = self._load(name, path)
            except BadRequestError as error:
                self.reject_at_startup(name, error)
        for folder in self._settings.adapter_folders:
            for file in unused_files(folder, [*sources.values()]):
                log.info("%s is not used. An adapter is a folder or a safetensors file, and has one name.", file)

    def reject_at_startup(self, name: str, error: BadRequestError) -> None:
        """Raises StartupError for an adapter that cannot be used. A bare file in adapters/ is only set aside."""
        is_default = self.default is not None and self.default.name == name
        if is_default or not self._settings.is_loose_adapter(name):
            raise StartupError(str(error)) from None
        log.warning("%s", error)
        self.named.pop(name, None)
        self._rejected[name] = self._settings.adapter_sources[name]

    def set_default(self, path: str, scale: float, *, plugin_reads: bool = False) -> None:
        path = self._settings.locate(path)
        if os.path.isfile(path) and not plugin_reads:
            return  # a pipeline that takes such a file fuses it for good, and the others refuse to start
        adapter = self._configured(os.path.basename(path.rstrip("/")).removesuffix(".safetensors"), path)
        self.default = next((known for known in self.named.values() if known.path == adapter.path), adapter)
        self.default_scale = scale

    def all(self) -> list[Adapter]:
        return list(dict.fromkeys([*self.named.values(), *([self.default] if self.default else [])]))

    def all_current(self) -> list[Adapter]:
        """Returns all adapters as their files are now, except any that has broken. A request for that is told why."""
        adapters = []
        for adapter in self.all():
            with contextlib.suppress(BadRequestError):
                adapters.append(self.current(adapter))
        return adapters

    def knows(self, name: str) -> bool:
        """Returns whether the name is an adapter's, also while LoRA is off, so that such a request is refused."""
        if self.default and name == self.default.name:
            return True
        if not self._settings.enable_lora:
            return name in self._settings.adapter_sources
        return name in self.named or name in self._rejected

    def by_name(self, name: str) -> Adapter:
        if adapter := self.named.get(name):
            return self.current(adapter)
        if self.default and name == self.default.name:
            return self.current(self.default)
        if path := self._rejected.get(name):
            return self._load(name, path)
        self.check_enabled()
        raise NotFoundError(f"Unknown adapter {quoted(name)}. {self.hint_for(name)}", param="lora")

    def hint_for(self, name: str) -> str:
        """Returns a sentence that helps with an unknown name. It never names an adapter of OMNI_SM_ADAPTERS."""
        names = sorted(adapter.name for adapter in self.all())
        if len(names) <= _MOST_LISTED and not self._settings.adapters:
            return f"Known adapters: {', '.join(names) or 'none'}"
        nearest = difflib.get_close_matches(name[:128], names, 1)
        return "".join(f"Did you mean {quoted(it)}? " for it in nearest) + "GET /v1/models lists the adapters."

    def inspect_copy(self, name: str, path: str, origin: str) -> Adapter:
        """Validates an adapter that was fetched from `origin`. Its cache keeps it, so it is not remembered here."""
        return inspect_adapter(name, path, self._model_layers, origin)

    def by_path(self, name: str, path: str) -> Adapter:
        """Returns the adapter at a caller's path, which must be configured or lie inside an adapter root."""
        configured = {adapter.path for adapter in self.all()}
        if path not in configured:
            path = "" if "\0" in path else resolved(self._settings.locate(path))
        if path not in configured:
            self.check_enabled()
            if not inside(path or "\0", self._roots) or inside(path, self._closed):
                raise ForbiddenError(
                    "An adapter's path must name something that exists inside the model directory, SageMaker's other "
                    "model mounts or OMNI_SM_LORA_DIRS.",
                    param="lora",
                )
            if not inside(os.path.dirname(path), self._roots):  # the link is outside the roots: read nothing beside it
                path = os.path.realpath(path)
        return self._load(name, path)

    def current(self, adapter: Adapter) -> Adapter:
        """Returns the adapter, inspected again if its files have changed."""
        return self._load(adapter.name, adapter.path)

    def check_enabled(self) -> None:
        if not self._settings.enable_lora:
            raise BadRequestError("LoRA is off. Start the server with SM_VLLM_ENABLE_LORA=true.", param="lora")

    def _load(self, name: str, path: str) -> Adapter:
        adapter = self._by_path.get(path)
        if adapter is None or adapter.id != cache_id(path):
            adapter = inspect_adapter(name, path, self._model_layers)
            self._by_path[adapter.path] = adapter
        return adapter if adapter.name == name else replace(adapter, name=name)

    def _configured(self, name: str, path: str) -> Adapter:
        try:
            return self._load(name, path)
        except BadRequestError as error:
            raise StartupError(str(error)) from None

    @cached_property
    def _model_layers(self) -> ModelLayers:
        return ModelLayers.read(self._settings.model)
