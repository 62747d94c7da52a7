"""Handles GET /openapi.json with the engine's schema, reduced to what a caller of this model can use."""

import copy
from collections.abc import Iterator
from typing import Any

import msgspec

from omni_sm_serve import __version__
from omni_sm_serve.concurrency import on_media
from omni_sm_serve.engine_info import Abilities
from omni_sm_serve.errors import NotFoundError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.request import ignored_fields, model_support, normalize
from omni_sm_serve.protocol import routes, schema
from omni_sm_serve.protocol.fields import rules_of, unlisted_in
from omni_sm_serve.protocol.schema import Schema
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS

_FILE = {"type": "string", "description": "A data URL, base64, an http(s) URL or an allowed s3:// URI."}
_SIDE = {"type": "integer", "minimum": 1, "description": "In pixels. Give both sides, or size."}
_ADAPTER = {"type": "object", "properties": {"name": {"type": "string"}, "scale": {"type": "number"}}}
_LORA = {
    "anyOf": [{"type": "string"}, _ADAPTER, {"type": "array", "items": {"anyOf": [{"type": "string"}, _ADAPTER]}}],
    "description": "An adapter from /v1/models, or a stack of them.",
}
_ATTRIBUTES = {
    "name": "X-Amzn-SageMaker-Custom-Attributes",
    "in": "header",
    "schema": {"type": "string"},
    "description": "key=value pairs: route, method, adapter, adapter_scale, output and strict.",
}
_ERROR = {"description": 'An error, as {"error": {"message", "type", "param", "code"}}.'}


async def describe(core: Core, exchange: Exchange) -> None:
    await exchange.read_body(core.settings.max_body_bytes)
    if not core.facts.schema:
        raise NotFoundError("The engine serves no schema. SM_VLLM_DISABLE_FASTAPI_DOCS switches it off.")
    await exchange.responder.whole(200, await on_media(_document, core))


def _document(core: Core) -> bytes:
    theirs, paths = core.facts.schema, {}
    for route in routes.ROUTES:
        if route not in routes.OF_SAGEMAKER and (operations := _operations(core, route)):
            paths[route.path] = operations
    used: Schema = {}
    wanted = list(_references(paths))
    while wanted:
        reference = wanted.pop()
        if (name := reference.rpartition("/")[2]) not in used:
            used[name] = schema.component(theirs, reference)
            wanted += _references(used[name])
    info = {"title": "omni-sm-serve", "version": __version__, "x-main-route": core.facts.profile.main_route}
    return msgspec.json.encode(
        {"openapi": theirs.get("openapi"), "info": info, "paths": paths, "components": {"schemas": used}}
    )


def _operations(core: Core, route: routes.Route) -> Schema:
    if model_support.route_obstacle(route, core.facts.profile):
        return {}
    listed = core.facts.schema.get("paths", {}).get(route.path, {})
    operations = {method: copy.deepcopy(listed[method]) for method in map(str.lower, route.methods) if method in listed}
    for operation in operations.values():
        operation["parameters"] = [*operation.get("parameters", ()), _ATTRIBUTES]
        successes = {code: reply for code, reply in operation.get("responses", {}).items() if code < "400"}
        operation["responses"] = successes | {"default": _ERROR}
    if "post" in operations and (body := schema.body_of(core.facts.schema, route.path)):
        content = {"application/json": {"schema": _body(core, route, body)}}
        operations["post"]["requestBody"] = {"required": True, "content": content}
    return operations


def _body(core: Core, route: routes.Route, body: Schema) -> Schema:
    facts = core.facts
    fields = dict(body.get("properties", {}))
    if route.form:
        fields = {name: _as_json(name, field, route.form) for name, field in fields.items() if not name.endswith("[]")}
    if route.is_chat:
        # Chat's schema lacks what a diffusion stage reads. The other routes describe most of that.
        others = (schema.body_of(facts.schema, other.path) for other in (routes.VIDEO, routes.IMAGES, routes.SPEECH))
        described = {name: field for other in others for name, field in other.get("properties", {}).items()} | fields
        fields = {name: described.get(name, {}) for name in sorted(ignored_fields.known_names(route, facts) or fields)}
    if normalize.draws(route, facts.profile):
        fields |= {"width": _SIDE, "height": _SIDE}
    fields |= {name: entry for name in unlisted_in(route.body) if (entry := rules_of(name).schema)}
    fields.pop("lora", None)
    if core.settings.enable_lora and not core.selector.obstacle(route):
        fields["lora"] = _LORA
    if route is routes.SPEECH:
        fields = _for_speech_model(fields, facts.profile.abilities)
    for name in model_support.unread_inputs(route, facts.profile):
        fields.pop(name, None)
    return {"type": "object", "properties": fields, "required": body.get("required", [])}


def _for_speech_model(fields: Schema, abilities: Abilities) -> Schema:
    fields["response_format"] = fields.get("response_format", {}) | {"enum": list(SPEECH_FORMATS)}
    if abilities.needs_transcript:
        fields["ref_text"] = {
            "type": "string",
            "minLength": 1,
            "description": "The words of ref_audio, which needs them.",
        }
    if abilities.voice_source not in (None, "clip"):
        fields = {name: field for name, field in fields.items() if not rules_of(name).for_cloning}
    return fields | ({"task_type": {"const": abilities.task_type}} if abilities.task_type else {})


def _as_json(name: str, field: Schema, form: routes.Form) -> Schema:
    if name == "extra_params":
        return {"type": "object", "description": "Settings that are specific to this pipeline."}
    if name not in form.files and name not in form.json:
        return field
    several = name in form.repeated or name in form.json
    return {"anyOf": [_FILE, {"type": "array", "items": _FILE}]} if several else _FILE


def _references(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield value["$ref"]
    if isinstance(value, (dict, list)):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _references(inner)
