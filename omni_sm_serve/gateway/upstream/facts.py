"""The one writer of what the gateway knows about the engine and its model."""

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.gateway.upstream.inner import Inner, failure_of
from omni_sm_serve.logs import log
from omni_sm_serve.profile import EngineFacts
from omni_sm_serve.protocol.error_shape import read_engine_error
from omni_sm_serve.protocol.schema import field_names


class FactKeeper:
    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        self.facts = EngineFacts()

    async def learn(self) -> None:
        self.facts.profile = await self._inner.profile()
        self.facts.schema = await self._inner.schema()
        self.facts.field_names = field_names(self.facts.schema)
        cards = await self._inner.models()
        self.facts.base_names = [card["id"] for card in cards if not card.get("parent")]
        self.facts.loaded_adapters = frozenset(card["id"] for card in cards if card.get("parent"))

    async def load_adapter(self, adapter: Adapter) -> None:
        """An autoregressive stage has to know an adapter by its name."""
        if self.facts.profile.kind != "autoregressive" or adapter.name in self.facts.loaded_adapters:
            return
        body = {"lora_name": adapter.name, "lora_path": adapter.path}
        response = await self._inner.post("/v1/load_lora_adapter", body)
        if response.status_code == 404 and not adapter.on_hub:
            raise adapter.refusal("the engine loads adapters only with VLLM_ALLOW_RUNTIME_LORA_UPDATING=true")
        if not response.is_success:
            raise adapter.refusal(read_engine_error(response.status_code, response.content).rstrip("."))
        self.facts.loaded_adapters |= {adapter.name}

    async def unload_adapter(self, name: str) -> None:
        if name not in self.facts.loaded_adapters:
            return
        self.facts.loaded_adapters -= {name}
        # Callers can no longer reach it, which is what matters.
        if failure := failure_of(await self._inner.post("/v1/unload_lora_adapter", {"lora_name": name})):
            log.warning("The engine could not unload the adapter %r (%s).", name, failure)
