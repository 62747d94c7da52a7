"""Makes the engine compile for a batch, and for each kind of adapter, so that no caller has to wait for that."""

import time

from omni_sm_serve.adapters.inspection import Adapter
from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.lora.select import SelectedAdapter
from omni_sm_serve.gateway.warmup.runner import SampleRequest, WarmupRunner
from omni_sm_serve.gateway.warmup.verify_adapters import AdapterVerifier
from omni_sm_serve.logs import log

# No further adapter is begun after this long. Those left are verified when they are first asked for.
ADAPTER_SECONDS = 240.0
# Of this many requests at once, one runs alone and the rest as a batch.
_BATCH_REQUESTS = 4

# For each set of target layers, the adapter with the highest rank.
_Kinds = dict[frozenset[str], Adapter]


class TimeBudget:
    """Limits the time that one pass over the adapters may take."""

    def __init__(self) -> None:
        self._end = time.monotonic() + ADAPTER_SECONDS

    @property
    def remains(self) -> bool:
        return time.monotonic() < self._end


class Precompiler:
    def __init__(self, facts: EngineFacts, runner: WarmupRunner, verifier: AdapterVerifier) -> None:
        self._facts = facts
        self._runner = runner
        self._verifier = verifier
        self._compiled_for: _Kinds = {}

    async def add(self, adapter: Adapter) -> None:
        """Verifies an adapter that is registered while the server runs, and compiles for it."""
        await self._verifier.place(adapter)
        if not self._verifier.need_trials:
            return
        first_try = adapter.id not in self._verifier.tried
        try:
            await self.warm([adapter])
        except BadRequestError:
            sample = self._runner.sample
            if sample and first_try and _is_new_kind(adapter, self._compiled_for):  # the engine keeps its layers
                await self._compile_all(sample, TimeBudget())
            raise

    async def warm(self, adapters: list[Adapter]) -> None:
        """Tries each adapter out, the highest rank first, so that the engine's buffers grow only once."""
        budget = TimeBudget()
        adapters = sorted(adapters, key=lambda adapter: -adapter.rank)
        if adapters and self._runner.main_route:
            await self._runner.find(self._runner.main_route)
        sample = self._runner.sample
        if sample is None:
            return
        firsts = _first_of_their_kinds(adapters, self._compiled_for)
        await self._try_out(firsts, sample, budget)
        if firsts or not adapters:
            self._compiled_for |= {adapter.targets: adapter for adapter in firsts}
            await self._compile_all(sample, budget)
        await self._try_out(adapters, sample, budget)
        if left := [adapter.name for adapter in adapters if adapter.id not in self._verifier.has_effect]:
            log.warning("No time was left to warm up %s. Each is verified at its first request.", ", ".join(left))

    async def _try_out(self, adapters: list[Adapter], sample: SampleRequest, budget: TimeBudget) -> None:
        for adapter in adapters:
            if budget.remains:
                await self._verifier.try_out(adapter, sample.route)

    async def _compile_all(self, sample: SampleRequest, budget: TimeBudget) -> None:
        """Runs the base model and each kind of adapter again, as new target layers void the compiled code."""
        count = self._runs_for_each_kind()
        for selected in [*map(SelectedAdapter, self._compiled_for.values()), None]:
            if budget.remains:
                await self._runner.run_at_once(sample, selected, count)

    def _runs_for_each_kind(self) -> int:
        profile = self._facts.profile
        if profile.kind == "autoregressive":
            return 0
        if profile.kind == "diffusion" and profile.batch_size > 1:  # a batch compiles apart from a single request
            return _BATCH_REQUESTS
        if len(self._verifier.has_effect) > 1:  # a later trial has changed the model since an earlier one ran
            return 1
        return 0


def _first_of_their_kinds(adapters: list[Adapter], known: _Kinds) -> list[Adapter]:
    """Returns the first adapter of each new kind. `adapters` must be in falling order of rank."""
    firsts: _Kinds = {}
    for adapter in adapters:
        if _is_new_kind(adapter, known):
            firsts.setdefault(adapter.targets, adapter)
    return list(firsts.values())


def _is_new_kind(adapter: Adapter, kinds: _Kinds) -> bool:
    return adapter.targets not in kinds or kinds[adapter.targets].rank < adapter.rank
