"""Turns what a caller sent into what the engine gets. Requests, jobs, sockets and the warm-up all come through here.

`check` parses a body, renames its fields, selects the adapter, validates, and fetches the media. `encode` then writes
the result for the engine.
"""

from collections.abc import Container
from typing import Protocol

from msgspec.structs import replace

from omni_sm_serve.concurrency import offload, on_disk, on_media
from omni_sm_serve.engine_info import EngineFacts
from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.lora.select import ADAPTER_HEADER, AdapterRequest, SelectedAdapter, Selector
from omni_sm_serve.gateway.queue.budget import ByteReservation
from omni_sm_serve.gateway.queue.in_flight import Work
from omni_sm_serve.gateway.request import (
    bounds,
    defaults,
    forms,
    ignored_fields,
    model_support,
    normalize,
    output_format,
    planned_usage,
    text_lengths,
)
from omni_sm_serve.gateway.request.batch_key import settings_key
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.gateway.request.call import Call, CheckedRequest, EngineRequest
from omni_sm_serve.gateway.request.guards import Guards, Sources
from omni_sm_serve.gateway.request.media import conditions
from omni_sm_serve.gateway.request.media.fetch import Fetcher
from omni_sm_serve.gateway.request.media.locate import MediaInput, find_media
from omni_sm_serve.gateway.request.media.prepare import MediaPreparer
from omni_sm_serve.gateway.request.media.s3_objects import S3Media
from omni_sm_serve.gateway.request.voice_fields import translate_names
from omni_sm_serve.gateway.usage.counts import Usage
from omni_sm_serve.hooks import Hooks, Request
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.fields import asks_for_stream
from omni_sm_serve.protocol.multipart import write_multipart
from omni_sm_serve.protocol.routes import AUDIO, CHAT, IMAGES, INVOCATIONS, SPEECH, VIDEO, VIDEO_JOBS, VOICES
from omni_sm_serve.protocol.values import Fields
from omni_sm_serve.settings import Settings


class Trace(Protocol):
    """Receives what is learned of a caller's request step by step, so that a refusal is logged with it."""

    call: Call
    selected: SelectedAdapter | None
    ignored_fields: list[str] | None
    usage: Usage
    work: Work | None


class Pipeline:
    def __init__(
        self, settings: Settings, facts: EngineFacts, selector: Selector, s3_media: S3Media, hooks: Hooks
    ) -> None:
        self._hooks = hooks
        self._facts = facts
        self._settings = settings
        self._selector = selector
        self._guards = Guards(settings)
        self._bounds = bounds.Bounds(settings)
        self._media = MediaPreparer(Fetcher(settings, self._guards))
        self._s3_media = s3_media

    async def check(
        self, call: Call, body: bytes, reservation: ByteReservation, trace: Trace | None = None
    ) -> CheckedRequest:
        """Checks an HTTP request's body. Raises a RequestError for the caller if it cannot be served."""
        call, fields, added = await offload(reservation.size, self._parse, call, body)
        if trace:
            trace.call = call
        model_support.check_route(call.route, self._facts.profile)
        self._check_can_keep(call, fields or {})
        if trace:  # which the warm-up lacks
            await self._run_before(call, fields if fields is not None else {})
        is_stream = asks_for_stream(fields or {})
        if output_format.takes_link_request(call, fields or {}, can_link=self._settings.can_link):
            call = call.changed(output=output_format.AS_LINK)
        events = None if fields is None else output_format.apply(call, fields, self._facts.profile)
        if trace and is_stream and not events:
            self._hooks.check_stream()
        request = await self._check_fields(call, fields or {}, added, reservation, None, trace)
        request.events, request.unread = events, body if fields is None else None
        request.is_stream = is_stream
        return request

    async def check_message(
        self,
        call: Call,
        fields: Fields,
        reservation: ByteReservation,
        trace: Trace,
    ) -> CheckedRequest:
        """Checks one message of a socket, or with no fields its handshake. The socket's adapter stays as it is."""
        model_support.check_route(call.route, self._facts.profile)
        added: Fields = {}
        if call.route is SPEECH or (call.route.renders and fields.get("type") == "session.start"):
            normalize.translate(call.route, fields, self._facts.profile)
            added = defaults.apply(call.route, fields, self._facts.profile)
        if fields:
            await self._run_before(call, fields)
        so_far = trace.selected
        checked = await self._check_fields(call, fields, added, reservation, so_far, trace)
        trace.selected = so_far
        return checked

    async def encode(self, checked: CheckedRequest, size: int = 0) -> EngineRequest:
        """Writes the body for the engine, and leaves `checked` as it is. `size` is about how large it will be."""
        if checked.unread is not None:
            return EngineRequest(checked.call, [checked.unread], {}, checked.selected, for_hooks=checked.for_hooks)
        return await offload(size, self._encode, checked)

    async def _run_before(self, call: Call, fields: Fields) -> None:
        if self._hooks.before:
            adapter = call.attributes.adapter or call.adapter_header
            await self._hooks.run_before(Request(call.route.path, call.tenant, fields, adapter))

    def _check_can_keep(self, call: Call, fields: Fields) -> None:
        if call.route not in (VOICES, VIDEO_JOBS):
            return
        if fields.get("tenant") not in (None, call.tenant):  # it would be kept where that tenant's is not
            raise BadRequestError("A tenant is named in the custom attributes, as in tenant=acme.", param="tenant")
        if self._settings.many_instances and not self._settings.store:
            instead = "Send ref_audio with each request" if call.route is VOICES else f"Use {VIDEO.path}"
            raise BadRequestError(
                f"This endpoint may have several instances and has no store, so the others would not find what "
                f"{call.route.path} keeps on this one. {instead}, or deploy with OMNI_SM_STORE=s3://BUCKET/PREFIX.",
                param="route",
            )

    def _parse(self, call: Call, body: bytes) -> tuple[Call, Fields | None, Fields]:
        """Returns the call, which a chat's body may redirect, its fields, and the defaults among them.

        The fields are None if the body passes unread.
        """
        fields = parse_body(body, call.headers, call.route)
        if fields is None:
            return call, None, {}
        if call.route is INVOCATIONS and "messages" in fields:
            call = replace(call, route=CHAT, path=CHAT.path)
        if not call.route.any_body:
            normalize.translate(call.route, fields, self._facts.profile)
        if call.route.form:
            forms.normalize(fields, call.route.form)
        return call, fields, defaults.apply(call.route, fields, self._facts.profile)

    async def _check_fields(
        self,
        call: Call,
        fields: Fields,
        added: Fields,
        reservation: ByteReservation,
        so_far: SelectedAdapter | None,
        trace: Trace | None,
    ) -> CheckedRequest:
        """Takes the adapter out of the fields, validates the rest, and puts their media in place.

        `added` holds the defaults among the fields. They are not the caller's, unless a hook has changed them.
        """
        selected = None
        if call.route.speaks:
            translate_names(fields, self._settings.voice_aliases)
        if requested := await offload(reservation.size, self._take_adapter_request, call, fields):
            selected = await self._selector.resolve(
                call.route, requested, so_far, call.tenant, trace.work if trace else None
            )
        if trace:
            trace.selected = selected
        is_video, abilities = call.route in (VIDEO, VIDEO_JOBS), self._facts.profile.abilities
        own = {name: value for name, value in fields.items() if name not in added or added[name] != value}
        asked = _size_and_frames(own) if is_video else {}
        ours = fields.keys() - own.keys()
        inputs, sources, unread = await offload(reservation.size, self._validate, call, fields, ours, trace)
        local = await on_disk(self._guards.resolve_paths, sources.on_disk) if sources.on_disk else set()
        if sources.in_s3:
            await self._s3_media.fetch(sources.in_s3, reservation)
        if inputs:
            await self._media.prepare(call.route, fields, inputs, local, self._facts.profile, reservation)
        await self._media.inline_urls(sources.on_web, reservation)
        if inputs and is_video and abilities.takes_conditions:
            await on_media(conditions.lay_out, fields, inputs, abilities, own)
            self._bounds.check(fields, unread, abilities)  # the source's rate may have given `seconds` more frames
        made = _size_and_frames(fields) if is_video else {}
        changes = dict(made.items() - asked.items())
        return CheckedRequest(call, fields, selected, changes=changes, usage=trace.usage if trace else Usage())

    def _take_adapter_request(self, call: Call, fields: Fields) -> AdapterRequest | None:
        if call.query:
            self._selector.check_query(call.query)
        return self._selector.take_adapter_request(call.route, fields, call.attributes, call.adapter_header)

    def _validate(
        self, call: Call, fields: Fields, ours: Container[str], trace: Trace | None
    ) -> tuple[list[MediaInput], Sources, Container[str]]:
        """Returns the inputs, the values that point at files, and the names that nothing reads."""
        route, profile = call.route, self._facts.profile
        unread = [name for name in ignored_fields.find(route, fields, self._facts) if name not in ours]
        if unread and trace:
            trace.ignored_fields = ignored_fields.shown(unread)
        if unread and call.attributes.strict:
            raise ignored_fields.refusal(unread[0], route, self._facts)
        text_lengths.check(route, fields, profile)
        inputs = find_media(route, fields, users_alone=profile.kind == "diffusion")
        sources = self._guards.check(fields, unread)
        model_support.check_inputs(route, inputs, profile)
        self._check_bounds(call, fields, ignored := frozenset(unread))
        return inputs, sources, ignored

    def _check_bounds(self, call: Call, fields: Fields, unread: Container[str]) -> None:
        route, profile = call.route, self._facts.profile
        draws = normalize.draws(route, profile) or route is AUDIO
        bounds.validate_values(route, fields, unread, draws=draws)
        if draws:
            bounds.complete_render(route, fields, unread, profile.abilities)
        if route.renders or route.decodes or route.always_draws:
            self._bounds.check(fields, unread, profile.abilities)

    def _encode(self, checked: CheckedRequest) -> EngineRequest:
        call, fields, selected = checked.call, checked.fields, checked.selected
        request = EngineRequest(call, [], {}, selected, events=checked.events)
        request.sample_rate = self._facts.sample_rate_for(fields) if call.route.makes == "audio" else None
        request.for_hooks = checked.for_hooks if self._hooks.after else None  # it keeps the input media in memory
        request.size_is_certain = call.route is IMAGES and bounds.is_made_as_asked(
            fields, self._facts.profile.abilities
        )
        if not request.size_is_certain and normalize.returns_images(call.route, fields, self._facts.profile):
            request.sides_asked = bounds.sides_asked(call.route, fields)
        request.planned = planned_usage.of_request(call.route, fields, self._facts.profile)
        if request.size_is_certain:  # such a reply is not measured
            request.planned |= planned_usage.of_images(fields)
        if call.tenant and (with_usage := planned_usage.asking_for_tokens(call.route, fields)):
            fields, request.hides_usage = with_usage, True
        if call.route.renders or call.route is VIDEO_JOBS:
            path = VIDEO.path if call.route is VIDEO_JOBS else call.path
            request.batch_key = (path, selected and (selected.adapter.id, selected.scale), settings_key(fields))
        if selected:
            fields = selected.written_into(fields)
            if selected.by_name:  # the engine's own /invocations overwrites `model` with this header
                request.headers[ADAPTER_HEADER] = selected.adapter.name.encode()
        if form := call.route.form:
            parts = forms.to_parts(fields, form, self._facts.profile)
            request.headers[b"content-type"], request.body = write_multipart(parts)
        else:
            request.headers[b"content-type"] = b"application/json"
            request.body = jsoncodec.encode(fields)
        return request


def _size_and_frames(fields: Fields) -> dict[str, str]:
    frames = bounds.frames_asked(fields)
    return {
        name: str(it) for name, it in (("size", fields.get("size")), ("num_frames", frames and f"{frames:g}")) if it
    }
