"""Keeps track of which version of an adapter is current under OMNI_SM_ADAPTERS, also through an outage."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import NamedTuple

from omni_sm_serve.adapters.library import Library, Version
from omni_sm_serve.adapters.library_files import LibraryError
from omni_sm_serve.concurrency import on_adapter_checks
from omni_sm_serve.errors import ConflictError, quoted
from omni_sm_serve.gateway.queue.in_flight import InFlight
from omni_sm_serve.logs import log_often
from omni_sm_serve.protocol import limits

# With a known version to go on with, a check that takes longer counts as an outage.
PATIENCE_SECONDS = 2.0
_MOST_KNOWN = 20_000
_SETTLE_POLLS = 40


class Wanted(NamedTuple):
    name: str
    tenant: str | None
    # Set if the model has an adapter of this name, which only the tenant's own overrides.
    only_own: bool


@dataclass
class _Known:
    version: Version | None
    # By `time.monotonic`: when the place last confirmed it, and when that was last tried.
    verified_at: float
    tried_at: float


class _Check(NamedTuple):
    began: float
    task: asyncio.Task[Version | None]


def being_replaced(wanted: Wanted) -> ConflictError:
    return ConflictError(f"The files of the adapter {quoted(wanted.name)} are being replaced. Retry.", param="lora")


class Versions:
    def __init__(self, library: Library, in_flight: InFlight) -> None:
        self._library = library
        self._in_flight = in_flight
        self._known: dict[Wanted, _Known] = {}
        self._checks: dict[Wanted, _Check] = {}

    async def current(self, wanted: Wanted) -> Version | None:
        """Returns a version that was current at most ADAPTER_FRESH_SECONDS ago. An absence is always checked anew."""
        asked = time.monotonic()
        if (known := self._known.get(wanted)) and (age := asked - known.tried_at) < limits.ADAPTER_FRESH_SECONDS:
            if age > limits.ADAPTER_FRESH_SECONDS * (0.75 if known.verified_at == known.tried_at else 0.25):
                self._start_check(wanted)  # so that no request for a busy adapter has to wait
            return known.version
        while True:
            check = self._start_check(wanted)
            # A check that began before this call does not prove absence: the adapter may have been uploaded since.
            if (version := await asyncio.shield(check.task)) or check.began >= asked:
                return version

    def forget(self, wanted: Wanted) -> None:
        self._known.pop(wanted, None)

    def _start_check(self, wanted: Wanted) -> _Check:
        if wanted not in self._checks:
            self._checks[wanted] = _Check(time.monotonic(), self._in_flight.detach(self._check(wanted)))
        return self._checks[wanted]

    async def _check(self, wanted: Wanted) -> Version | None:
        known = self._known.get(wanted)
        if known and known.verified_at < time.monotonic() - limits.ADAPTER_OUTAGE_SECONDS:
            known = None
        try:
            return await self._find_settled(wanted, PATIENCE_SECONDS if known else limits.STORE_SECONDS)
        except LibraryError as error:
            if known is None:
                raise
            log_often(logging.WARNING, f"The adapter {quoted(wanted.name)} is used as it was last seen. {error}", {})
            known.tried_at = time.monotonic()
            return known.version
        finally:
            del self._checks[wanted]

    async def _find_settled(self, wanted: Wanted, seconds: float) -> Version | None:
        for _ in range(_SETTLE_POLLS):
            began, version = time.monotonic(), await self._find(wanted, seconds)
            if version is None or version.is_settled:
                self._remember(wanted, _Known(version, began, began))
                return version
            await asyncio.sleep(limits.ADAPTER_SETTLE_SECONDS / 10)
        raise being_replaced(wanted)

    async def _find(self, wanted: Wanted, seconds: float) -> Version | None:
        try:
            async with asyncio.timeout(seconds):
                return await on_adapter_checks(self._library.find, wanted.name, wanted.tenant, only_own=wanted.only_own)
        except TimeoutError:
            raise LibraryError(f"OMNI_SM_ADAPTERS did not answer within {seconds:g} s. Retry.") from None

    def _remember(self, wanted: Wanted, known: _Known) -> None:
        self.forget(wanted)
        if known.version or wanted.only_own:
            self._known[wanted] = known
        if len(self._known) > _MOST_KNOWN:
            self.forget(next(iter(self._known)))
