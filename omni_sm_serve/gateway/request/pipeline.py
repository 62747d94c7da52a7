"""From the body that a caller sent to the body that the engine gets: parse, adapter, guard, media, encode."""

import re
from typing import Protocol

from msgspec.structs import replace

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.gateway.request.batch_key import settings_key
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.gateway.request.call import Call, EngineRequest
from omni_sm_serve.gateway.request.guards import Guards, Slot, check_prompt_length
from omni_sm_serve.gateway.request.offload import offload
from omni_sm_serve.gateway.request.s3_media import S3Media, Tally
from omni_sm_serve.gateway.request.selection import ADAPTER_HEADER, Choice, Selector, Wish
from omni_sm_serve.gateway.request.voices import without_needless_labels
from omni_sm_serve.profile import EngineFacts
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.multipart import write_multipart
from omni_sm_serve.protocol.routes import CHAT, INVOCATIONS, Form, Lora
from omni_sm_serve.protocol.values import Fields

# Plain text that is sent as a form parses to one long name, and that must not be logged.
_FIELD_NAME = re.compile(r"[\w\[\]-]{1,40}", re.ASCII)
_LOGGED_FIELDS = 10


class Trace(Protocol):
    """What is known of a request so far, so that a refusal is logged with it."""

    call: Call
    choice: Choice | None


class Pipeline:
    def __init__(self, facts: EngineFacts, selector: Selector, guards: Guards, s3_media: S3Media) -> None:
        self._facts = facts
        self._selector = selector
        self._guards = guards
        self._s3_media = s3_media

    async def prepare(self, call: Call, body: bytes, tally: Tally, trace: Trace | None = None) -> EngineRequest:
        call, fields = await offload(tally.size, _parse, call, body)
        if trace:
            trace.call = call
        choice = await self.resolve(call, {} if fields is None else fields, tally, trace=trace)
        if fields is None:
            return EngineRequest(call, [body], {}, choice)
        return await offload(tally.size, self.encode, call, fields, choice)

    async def resolve(
        self, call: Call, fields: Fields, tally: Tally, so_far: Choice | None = None, trace: Trace | None = None
    ) -> Choice | None:
        """The steps that every door takes. The fields lose their mentions of adapters, and gain their media from S3."""
        choice = None
        if wish := await offload(tally.size, self.take_wish, call, fields):
            choice = await self._selector.resolve(call.route, wish, so_far)
        if trace:
            trace.choice = choice
        if in_s3 := await offload(tally.size, self.confine, call, fields):
            await self._s3_media.fetch(in_s3, tally)
        return choice

    def take_wish(self, call: Call, fields: Fields) -> Wish | None:
        if call.query:
            self._selector.check_query(call.query)
        return self._selector.take_wish(call.route, fields, call.attributes, call.adapter_header)

    def confine(self, call: Call, fields: Fields) -> list[Slot]:
        """Applies the guards, and writes local paths as they were checked. Returns the media that has to be fetched."""
        renders_here = call.route.renders and self._facts.profile.kind == "diffusion"
        if renders_here or call.route.lora is Lora.FIELD:
            check_prompt_length(fields)
        sources = self._guards.check(fields)
        for slot, path in sources.local:
            slot.replace(path)
        return sources.in_s3

    def encode(self, call: Call, fields: Fields, choice: Choice | None) -> EngineRequest:
        request = EngineRequest(call, [], {}, choice)
        if call.route.speaks:
            fields = without_needless_labels(call.route, fields)
        if call.route.renders:
            request.batch_key = (call.path, choice and (choice.adapter.id, choice.scale), settings_key(fields))
        if choice:
            fields = choice.written_into(fields)
            if choice.by_name:  # the engine's own /invocations overwrites `model` with this header
                request.headers[ADAPTER_HEADER] = choice.adapter.name.encode()
        if form := call.route.form:
            request.ignored_fields = _unknown_names(fields, form)
            parts = forms.to_parts(fields, form, mixed_references=self._facts.profile.mixed_references)
            request.headers[b"content-type"], request.body = write_multipart(parts)
        else:
            request.headers[b"content-type"] = b"application/json"
            request.body = jsoncodec.encode(fields)
        return request


def _parse(call: Call, body: bytes) -> tuple[Call, Fields | None]:
    """The call as its body shows it to be, and the fields. None is a body that passes unread."""
    fields = parse_body(body, call.headers.get(b"content-type", b""), call.route)
    if fields is None:
        return call, None
    if call.route is INVOCATIONS and "messages" in fields:
        call = replace(call, route=CHAT, path=CHAT.path)
    if call.route.form:
        forms.normalise(fields, call.route.form)
    if call.attributes.output and _asks_for_events(fields):
        raise BadRequestError("output= stores a whole result. Leave out stream.", param="output")
    return call, fields


def _asks_for_events(fields: Fields) -> bool:
    return fields.get("stream") in (True, "true") or fields.get("stream_format") == "sse"


def _unknown_names(fields: Fields, form: Form) -> list[str]:
    unknown = [name for name, value in fields.items() if value != "" and not form.knows(name)]
    return list(filter(_FIELD_NAME.fullmatch, unknown))[:_LOGGED_FIELDS]
