"""The one writer of what the gateway knows about the engine and its model."""

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.upstream.inner import Inner, failure_of
from omni_sm_serve.logs import log
from omni_sm_serve.profile import EngineFacts


class FactKeeper:
    def __init__(self, inner: Inner) -> None:
        self._inner = inner
        self.facts = EngineFacts()

    async def learn(self) -> None:
        self.facts.profile = await self._inner.profile()
        cards = await self._inner.models()
        self.facts.base_names = [card["id"] for card in cards if not card.get("parent")]
        self.facts.loaded_adapters = frozenset(card["id"] for card in cards if card.get("parent"))

    async def load_adapter(self, name: str, path: str) -> None:
        if name not in self.facts.loaded_adapters:
            await self._tell("/v1/load_lora_adapter", lora_name=name, lora_path=path)
            self.facts.loaded_adapters |= {name}

    async def unload_adapter(self, name: str) -> None:
        if name not in self.facts.loaded_adapters:
            return
        self.facts.loaded_adapters -= {name}
        try:
            await self._tell("/v1/unload_lora_adapter", lora_name=name)
        except BadRequestError as error:  # callers can no longer reach it, which is what matters
            log.warning("%s", error)

    async def _tell(self, path: str, **body: str) -> None:
        if failure := failure_of(await self._inner.post(path, body)):
            raise BadRequestError(
                f"The engine refused {path} ({failure}). An autoregressive model takes adapters only on vLLM-Omni "
                "0.28, with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=true."
            )
