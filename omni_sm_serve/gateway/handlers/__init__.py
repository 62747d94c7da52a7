"""The routes that the gateway answers or rewrites. Every other goes to `relay.pass_on`."""

from collections.abc import Awaitable, Callable

from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import adapters, models, openapi, relay
from omni_sm_serve.gateway.handlers.videos import VideoJobs
from omni_sm_serve.protocol import routes

Handler = Callable[[Core, Exchange], Awaitable[None]]


def handler_table(core: Core) -> dict[tuple[routes.Route, str], Handler]:
    jobs = VideoJobs(core.inner, core.settings.max_queue)
    return {
        (routes.INVOCATIONS, "POST"): relay.pass_on_unrouted,
        (routes.OPENAPI, "GET"): openapi.describe,
        (routes.ADAPTERS, "POST"): adapters.register,
        (routes.ADAPTER, "DELETE"): adapters.unregister,
        (routes.MODELS, "GET"): models.list_models,
        (routes.VIDEO_JOBS, "POST"): jobs.create,
        (routes.VIDEO_JOB, "DELETE"): jobs.delete,
    }
