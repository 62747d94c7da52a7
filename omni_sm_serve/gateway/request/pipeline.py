"""From the body that a caller sent to the body that the engine gets: parse, adapter, guard, media, encode."""

import re

from omni_sm_serve.errors import BadRequestError
from omni_sm_serve.gateway.request import forms
from omni_sm_serve.gateway.request.batch_key import settings_key
from omni_sm_serve.gateway.request.body import parse_body
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.guards import Guards, Slot, check_prompt_length
from omni_sm_serve.gateway.request.offload import offload
from omni_sm_serve.gateway.request.s3_media import Store
from omni_sm_serve.gateway.request.selection import ADAPTER_HEADER, Selector, Wish
from omni_sm_serve.protocol import jsoncodec
from omni_sm_serve.protocol.multipart import write_multipart
from omni_sm_serve.protocol.routes import CHAT, INVOCATIONS, Lora
from omni_sm_serve.protocol.values import Fields

# Plain text that is sent as a form parses to one long name, and that must not be logged.
_FIELD_NAME = re.compile(r"[\w\[\]-]{1,40}", re.ASCII)


class Pipeline:
    def __init__(self, selector: Selector, guards: Guards, store: Store) -> None:
        self._selector = selector
        self._guards = guards
        self._store = store

    async def prepare(self, call: Call) -> None:
        """Replaces the call's body. With no adapter and no media to fetch, a large one changes thread once."""
        fields, wish, in_s3 = await offload(call.size, self._read, call)
        if wish:
            call.choice = await self._selector.resolve(call.route, wish, None)
            in_s3 = await offload(call.size, self._guard_and_encode, call, fields)
        if fields and in_s3:
            size = call.received_bytes + await self._store.fetch(in_s3, call.received_bytes)
            await offload(size, self.encode, call, fields)

    async def screen(self, call: Call, fields: Fields, size: int) -> None:
        """The same steps for a socket's message, short of encoding it."""
        wish = await offload(size, self.take_wish, call, fields)
        call.choice = await self._selector.resolve(call.route, wish, call.choice) if wish else None
        if in_s3 := await offload(size, self.guard, call, fields):
            await self._store.fetch(in_s3, size)

    def _read(self, call: Call) -> tuple[Fields | None, Wish | None, list[Slot]]:
        call.body = [body := b"".join(call.body)]
        fields = parse_body(body, call.headers.get(b"content-type", b""), call.route)
        if call.route is INVOCATIONS and fields and "messages" in fields:
            call.route, call.path = CHAT, CHAT.path
        if call.route.form and fields is not None:
            forms.normalise(fields, call.route.form)
        if wish := self.take_wish(call, {} if fields is None else fields):
            return fields, wish, []
        return fields, None, self._guard_and_encode(call, fields)

    def _guard_and_encode(self, call: Call, fields: Fields | None) -> list[Slot]:
        """Leaves the encoding for later if there is media to fetch."""
        if fields is None:
            return []
        in_s3 = self.guard(call, fields)
        if call.attributes.output and _asks_for_events(fields):
            raise BadRequestError("output= stores a whole result. Leave out stream.", param="output")
        if not in_s3:
            self.encode(call, fields)
        return in_s3

    def take_wish(self, call: Call, fields: Fields) -> Wish | None:
        if call.query:
            self._selector.check_query(call.query)
        return self._selector.read(call.route, fields, call.attributes, call.adapter_header)

    def guard(self, call: Call, fields: Fields) -> list[Slot]:
        """The rules that hold by every door. Returns the media that has to be fetched."""
        if call.route.lora is Lora.FIELD or (call.route.renders and self._selector.profile.kind == "diffusion"):
            check_prompt_length(fields)
        return self._guards.check(fields)

    def encode(self, call: Call, fields: Fields) -> None:
        choice, form = call.choice, call.route.form
        if call.route.renders:
            call.batch_key = (call.path, choice and (choice.adapter.id, choice.scale), settings_key(fields))
        if choice:
            choice.write(fields)
        if choice and choice.by_name:  # the engine's own /invocations overwrites `model` with this header
            call.headers[ADAPTER_HEADER] = choice.adapter.name.encode()
        if form:
            call.ignored_fields = [
                n for n in fields if not form.knows(n) and fields[n] != "" and _FIELD_NAME.fullmatch(n)
            ][:10]
            parts = forms.to_parts(fields, form, mixed_references=self._selector.profile.mixed_references)
            call.headers[b"content-type"], call.body = write_multipart(parts)
        else:
            call.headers[b"content-type"], call.body = b"application/json", jsoncodec.encode(fields)


def _asks_for_events(fields: Fields) -> bool:
    return fields.get("stream") in (True, "true") or fields.get("stream_format") == "sse"
