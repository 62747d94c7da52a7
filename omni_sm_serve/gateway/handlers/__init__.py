"""Maps the routes that the gateway answers or rewrites to their handlers. Every other goes to `default.pass_on`."""

import functools
from collections.abc import Awaitable, Callable

from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.exchange import Exchange
from omni_sm_serve.gateway.handlers import adapters, default, engine_videos, models, openapi, transform
from omni_sm_serve.gateway.handlers.engine_voices import EngineVoices, list_voices
from omni_sm_serve.gateway.handlers.images import draw
from omni_sm_serve.gateway.handlers.speech import speak
from omni_sm_serve.gateway.handlers.speech_batch import speak_batch
from omni_sm_serve.gateway.handlers.stored_videos import StoredVideos
from omni_sm_serve.gateway.handlers.voices import StoredVoices
from omni_sm_serve.protocol import routes

Handler = Callable[[Core, Exchange], Awaitable[None]]


def handler_table(
    core: Core, dispatch: transform.Dispatch, *, for_tenants: bool
) -> dict[tuple[routes.Route, str], Handler]:
    table: dict[tuple[routes.Route, str], Handler] = {
        (routes.INVOCATIONS, "POST"): functools.partial(draw, answer=default.answer_unrouted),
        (transform.RECORDS, "POST"): functools.partial(transform.answer_records, dispatch),
        (routes.EXECUTION_PARAMETERS, "GET"): transform.execution_parameters,
        (routes.OPENAPI, "GET"): openapi.describe,
        (routes.ADAPTERS, "POST"): adapters.register,
        (routes.ADAPTER, "DELETE"): adapters.unregister,
        (routes.MODELS, "GET"): models.list_models,
        (routes.MODEL, "GET"): models.describe_model,
        **{(route, "POST"): draw for route in routes.ROUTES if route.makes == "image" or route.is_chat},
        (routes.SPEECH, "POST"): speak,
        (routes.SPEECH_BATCH, "POST"): speak_batch,
    }
    if for_tenants or core.settings.store:
        voices = StoredVoices(core.voices)
        table |= {
            (routes.VOICES, "POST"): voices.upload,
            (routes.VOICES, "GET"): voices.page,
            (routes.VOICE, "DELETE"): voices.delete,
        }
    else:
        table |= {(routes.VOICES, "POST"): EngineVoices().upload, (routes.VOICES, "GET"): list_voices}
    # A job that the engine keeps would pass the hook `after` by, and could lose its adapter's files while it waits.
    if for_tenants or core.settings.store or core.hooks.after or core.adapter_cache:
        videos = StoredVideos(core.job_runner)
        return table | {
            (routes.VIDEO_JOBS, "POST"): videos.create,
            (routes.VIDEO_JOBS, "GET"): videos.page,
            (routes.VIDEO_JOB, "GET"): videos.poll,
            (routes.VIDEO_JOB, "DELETE"): videos.delete,
            (routes.VIDEO_CONTENT, "GET"): videos.download,
        }
    return table | {
        (routes.VIDEO_JOBS, "POST"): engine_videos.create,
        (routes.VIDEO_JOBS, "GET"): engine_videos.page,
        (routes.VIDEO_JOB, "DELETE"): engine_videos.delete,
    }
