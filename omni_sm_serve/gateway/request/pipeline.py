"""From the body that a caller sent to the body that the engine gets: parse, adapter, fit, guard, media, encode."""

from collections.abc import Container
from typing import Protocol

from msgspec.structs import replace

from omni_sm_serve.concurrency import offload
from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.gateway.lora.select import ADAPTER_HEADER, AdapterRequest, SelectedAdapter, Selector
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.request import bounds, forms, ignored_fields, model_support, normalize, output_format
from omni_sm_serve.gateway.request.batch_key import settings_key
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.gateway.request.call import Call, CheckedRequest, EngineRequest
from omni_sm_serve.gateway.request.guards import Guards, Sources, check_prompt_length
from omni_sm_serve.gateway.request.media.fetch import Fetcher
from omni_sm_serve.gateway.request.media.locate import MediaInput, find_media
from omni_sm_serve.gateway.request.media.prepare import MediaPreparer
from omni_sm_serve.gateway.request.media.s3_objects import S3Media
from omni_sm_serve.gateway.request.plain import PlainRequests
from omni_sm_serve.gateway.request.voice_fields import without_needless_labels
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.multipart import write_multipart
from omni_sm_serve.protocol.routes import AUDIO, CHAT, IMAGES, INVOCATIONS, VIDEO, VIDEO_JOBS, Lora
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.settings import Settings


class Trace(Protocol):
    """What is known of a request so far, so that a refusal is logged with it."""

    call: Call
    selected: SelectedAdapter | None
    ignored_fields: list[str] | None


class Pipeline:
    def __init__(self, settings: Settings, facts: EngineFacts, selector: Selector, s3_media: S3Media) -> None:
        self._facts = facts
        self._selector = selector
        self._guards = Guards(settings)
        self._bounds = bounds.Bounds(settings)
        self._media = MediaPreparer(Fetcher(settings, self._guards))
        self._s3_media = s3_media
        self.plain = PlainRequests()

    async def prepare(self, call: Call, body: bytes, reservation: ByteReservation) -> EngineRequest:
        return await self.finish(await self.draft(call, body, reservation), reservation)

    async def draft(
        self, call: Call, body: bytes, reservation: ByteReservation, trace: Trace | None = None
    ) -> CheckedRequest:
        call, fields = await offload(reservation.size, self.read, call, body)
        if trace:
            trace.call = call
        model_support.check_route(call.route, self._facts.profile)
        if fields is None:
            return CheckedRequest(call, {}, await self.resolve(call, {}, reservation, trace=trace), unread=body)
        events = output_format.settle(call, fields, self._facts.profile)
        return CheckedRequest(call, fields, await self.resolve(call, fields, reservation, trace=trace), events)

    async def finish(self, draft: CheckedRequest, reservation: ByteReservation) -> EngineRequest:
        if draft.unread is not None:
            return EngineRequest(draft.call, [draft.unread], {}, draft.selected)
        request = await offload(reservation.size, self.encode, draft.call, draft.fields, draft.selected)
        request.events = draft.events
        request.size_is_certain = draft.call.route is IMAGES and bounds.is_made_as_asked(
            draft.fields, self._facts.profile.abilities
        )
        return request

    def read(self, call: Call, body: bytes) -> tuple[Call, Fields | None]:
        """The call as its body shows it to be, and the fields in the engine's words, unless it passes unread."""
        fields = parse_body(body, call.headers, call.route)
        if fields is None:
            return call, None
        if call.route is INVOCATIONS and "messages" in fields:
            call = replace(call, route=CHAT, path=CHAT.path)
        if not call.route.any_body:
            normalize.translate(call.route, fields, self._facts.profile)
        if call.route.form:
            forms.normalise(fields, call.route.form)
        return call, fields

    async def resolve(
        self,
        call: Call,
        fields: Fields,
        reservation: ByteReservation,
        so_far: SelectedAdapter | None = None,
        trace: Trace | None = None,
    ) -> SelectedAdapter | None:
        """The steps that every door takes. The fields lose their mentions of adapters, and gain their media."""
        selected = None
        if requested := await offload(reservation.size, self.take_adapter_request, call, fields):
            selected = await self._selector.resolve(call.route, requested, so_far)
        if trace:
            trace.selected = selected
        if call.route is not IMAGES or not self.plain.has_passed(fields):
            await self.complete(call, fields, reservation, trace)
        return selected

    def take_adapter_request(self, call: Call, fields: Fields) -> AdapterRequest | None:
        if call.query:
            self._selector.check_query(call.query)
        return self._selector.take_adapter_request(call.route, fields, call.attributes, call.adapter_header)

    async def complete(
        self, call: Call, fields: Fields, reservation: ByteReservation, trace: Trace | None = None
    ) -> None:
        """Checks the fields, and then fetches and mends their media."""
        places, sources = await offload(reservation.size, self._check, call, fields, trace)
        if sources.in_s3:
            await self._s3_media.fetch(sources.in_s3, reservation)
        if places:
            local = {path for _, path in sources.local}
            await self._media.take(call.route, places, local, self._facts.profile.abilities, reservation)

    def _check(self, call: Call, fields: Fields, trace: Trace | None) -> tuple[list[MediaInput], Sources]:
        route, profile = call.route, self._facts.profile
        unread = ignored_fields.find(route, fields, self._facts)
        if unread and trace:
            trace.ignored_fields = ignored_fields.shown(unread)
        if unread and call.attributes.strict:
            raise ignored_fields.refusal(unread[0], route, self._facts)
        if (route.renders and profile.kind == "diffusion") or route.lora is Lora.FIELD:
            check_prompt_length(fields)
        places = find_media(route, fields, users_alone=profile.kind == "diffusion")
        sources = self._guards.check(fields)
        for slot, path in sources.local:  # as they were checked
            slot.replace(path)
        model_support.check_inputs(route, places, profile)
        self._check_bounds(call, fields, frozenset(unread) if unread else ())
        if route is IMAGES and not unread:
            self.plain.note_passed(fields)
        return places, sources

    def _check_bounds(self, call: Call, fields: Fields, unread: Container[str]) -> None:
        route, profile = call.route, self._facts.profile
        if normalize.draws(route, profile) or route is AUDIO:
            bounds.settle_render(route, fields, unread, profile.abilities)
        if route.renders or route.decodes or route.lora is Lora.FIELD:
            self._bounds.check(fields, unread, profile.abilities)

    def encode(self, call: Call, fields: Fields, selected: SelectedAdapter | None) -> EngineRequest:
        request = EngineRequest(call, [], {}, selected)
        if call.route.speaks:
            fields = without_needless_labels(call.route, fields)
        if call.route.renders or call.route is VIDEO_JOBS:
            path = VIDEO.path if call.route is VIDEO_JOBS else call.path
            request.batch_key = (path, selected and (selected.adapter.id, selected.scale), settings_key(fields))
        if selected:
            fields = selected.written_into(fields)
            if selected.by_name:  # the engine's own /invocations overwrites `model` with this header
                request.headers[ADAPTER_HEADER] = selected.adapter.name.encode()
        if form := call.route.form:
            parts = forms.to_parts(fields, form, mixed_references=self._facts.profile.mixed_references)
            request.headers[b"content-type"], request.body = write_multipart(parts)
        else:
            request.headers[b"content-type"] = b"application/json"
            request.body = jsoncodec.encode(fields)
        return request
