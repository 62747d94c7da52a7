"""Middleware that runs inside the real engine, in tests only."""

import json
import os
from pathlib import Path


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
