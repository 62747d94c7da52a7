"""An engine upgrade that adds or changes a route or a form field fails here."""

import json

import pytest

from omni_sm_serve import FORM_DATA_ROUTES, WS_ALLOWED_PATHS
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.errors import ForbiddenError
from omni_sm_serve.protocol.routes import ROUTES, RouteTable

pytestmark = pytest.mark.newest

# The engine has these, and the gateway answers 404 on purpose.
LEFT_OUT = {
    *("/openapi.json", "/docs", "/docs/oauth2-redirect", "/redoc", "/generative_scoring", "/inference/v1/generate"),
    *(f"/v1/{route}/{step}" for route in ("completions", "chat/completions") for step in ("render", "derender")),
    *("/v1/messages/render", "/v1/responses/render", "/v1/systemone"),
}
_SINCE_0_32 = {"timeline_guides", "guide_files"}
_SINCE_0_30 = {
    *(route.path for route in ROUTES if route.path.startswith("/v1/realtime/sessions")),
    *("control_reference", "control_type", "source_video", "source_audio", "video_noise_mask", "audio_noise_mask"),
}
# What our tables have and each engine lacks.
ABSENT = {"0.28": _SINCE_0_30 | _SINCE_0_32, "0.30": _SINCE_0_32, "0.32": {"/tokenize", "/detokenize"}}


@pytest.fixture(scope="module")
def engine(served):
    return json.loads((served("image").server.log.parent / "routes.json").read_text())


def absent():
    return ABSENT.get(engine_version()[:4], set())


def test_table_has_the_engines_routes_and_methods(engine):
    theirs = {}
    for kind, path, methods in engine["routes"]:
        if "WebSocket" not in kind and path not in LEFT_OUT:
            try:
                RouteTable().find(path)
            except ForbiddenError:
                continue
            theirs.setdefault(path, set()).update(methods or ["GET"])
    ours = {route.path: set(route.methods) for route in ROUTES if route.path not in absent()}
    for routes in (ours, theirs):  # the gateway's own; the engine has them only with some settings
        own = ("/adapters", "/openapi.json", "/execution-", "/v1/models/")
        for path in [path for path in routes if path.startswith(own)]:
            del routes[path]
    assert ours == theirs


def test_allowlist_is_the_engines_sockets(engine):
    assert {path for kind, path, _ in engine["routes"] if "WebSocket" in kind} == WS_ALLOWED_PATHS


def form_schemas(engine):
    for path, operations in engine["openapi"]["paths"].items():
        for kind, body in operations.get("post", {}).get("requestBody", {}).get("content", {}).items():
            if "form" in kind:
                name = body["schema"]["$ref"].rpartition("/")[2]
                yield path, engine["openapi"]["components"]["schemas"][name]["properties"]


def test_forms_have_the_engines_fields(engine):
    schemas = dict(form_schemas(engine))
    assert schemas.keys() == FORM_DATA_ROUTES
    for path, fields in schemas.items():
        form = RouteTable().find(path).form
        later = (
            absent()
            | {"mask"}
            | ({"return_stage_metrics"} if engine_version().startswith("0.28") and "videos" in path else set())
        )
        text = {name: json.dumps(schema) for name, schema in fields.items()}
        assert (form.text | form.files | form.json) - later == fields.keys()
        assert form.files - later == {name for name in text if "octet-stream" in text[name] or "binary" in text[name]}
        assert form.repeated - later == {name for name in text if '"array"' in text[name]}
