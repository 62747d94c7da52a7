"""Middleware that runs inside the real engine, in tests only."""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class DumpRoutes:
    """Writes the engine's own routes and OpenAPI schema to the file that TEST_ROUTES_FILE names."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        if scope["type"] == "lifespan":
            self.dump(scope["app"])
        await self.app(scope, receive, send)

    def dump(self, app):
        routes = [
            [type(route).__name__, route.path, sorted(getattr(route, "methods", None) or ())] for route in app.routes
        ]
        Path(os.environ["TEST_ROUTES_FILE"]).write_text(json.dumps({"routes": routes, "openapi": app.openapi()}))


class SpeechSocket:
    """The engine disables its speech socket for diffusion models. This puts the real handler back."""

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        state = scope["app"].state
        if scope["type"] == "websocket" and state.openai_streaming_speech is None:
            from vllm_omni.entrypoints.openai.serving_speech_stream import OmniStreamingSpeechHandler

            speech = state.openai_serving_speech
            speech.engine_client, speech.models = state.engine_client, state.openai_serving_models
            speech.model_config, speech.request_logger = SimpleNamespace(async_chunk=False), None
            speech._speech_output_policies = {}
            state.openai_streaming_speech = OmniStreamingSpeechHandler(speech)
        await self.app(scope, receive, send)
