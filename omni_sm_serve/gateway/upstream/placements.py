"""Having the plugin load an adapter before it is used. If every tensor has found its place, it needs no other proof."""

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.errors import RequestError, quoted
from omni_sm_serve.gateway.request.offload import on_disk
from omni_sm_serve.gateway.request.selection import Selector
from omni_sm_serve.gateway.upstream.inner import Inner


class Placements:
    def __init__(self, selector: Selector, inner: Inner) -> None:
        self._selector = selector
        self._inner = inner
        self._placed: set[int] = set()

    def is_due(self, adapter: Adapter) -> bool:
        return self._selector.profile.lora_way != "engine" and adapter.id not in self._placed

    async def ensure(self, adapter: Adapter) -> None:
        if not self.is_due(adapter):
            return
        verdict = await self._inner.place(adapter.path, adapter.id)
        await on_disk(adapter.check_unchanged)  # the worker may have finished a long render first
        if verdict.fault:
            raise adapter.refusal(verdict.fault)
        if verdict.error:
            raise RequestError(f"The engine failed to load the adapter {quoted(adapter.name)}: {verdict.error}")
        self._placed.add(adapter.id)
