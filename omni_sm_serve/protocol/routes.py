"""The one table of routes, and how a path is looked up in it."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache

from omni_sm_serve.errors import ForbiddenError, MethodNotAllowedError, NotFoundError, SettingsError, quoted
from omni_sm_serve.settings import Settings


class Lora(Enum):
    """How the engine can be told to use an adapter on a route."""

    NEVER = auto()
    FIELD = auto()  # a `lora` object, for a diffusion stage
    MODEL = auto()  # a name in `model`, for an autoregressive stage
    EITHER = auto()  # chat: whichever the model is


@dataclass(frozen=True)
class Form:
    """The fields of a form route, over all supported engine versions."""

    text: frozenset[str]
    files: frozenset[str]
    json: frozenset[str]
    repeated: frozenset[str]

    def knows(self, name: str) -> bool:
        return name in self.text or name in self.files or name in self.json


@dataclass(frozen=True, eq=False)
class Route:
    path: str
    methods: tuple[str, ...] = ("POST",)
    form: Form | None = None
    lora: Lora = Lora.NEVER
    # What a model must be able to make, for the route to fit it.
    makes: str | None = None
    # On a diffusion model, a POST holds the GPU until the reply.
    renders: bool = False
    # On an autoregressive model, a POST generates tokens. So does every route that renders.
    decodes: bool = False
    # Its fields may name a voice and hold a clip to clone.
    speaks: bool = False
    # Whether the engine's own handler notices that the caller has left.
    cancels: bool = True
    # The body may be something other than JSON, and then passes unread.
    any_body: bool = False
    # Served without an API key, and not logged.
    monitoring: bool = False


def _form(text: str, files: str, json: str = "", repeated: str = "") -> Form:
    return Form(*(frozenset(names.split()) for names in (text, files, json, repeated)))


_VIDEO_FORM = _form(
    text="""prompt model seconds size user width height num_frames fps aspect_ratio short_edge num_outputs_per_prompt
        start_time_seconds quality num_inference_steps guidance_scale guidance_scale_2 boundary_ratio flow_shift
        true_cfg_scale seed generate_sound sound_duration negative_prompt enable_frame_interpolation
        frame_interpolation_exp frame_interpolation_scale frame_interpolation_model_path control_type
        return_stage_metrics""",
    files="""input_reference input_references control_reference source_video source_audio video_noise_mask
        audio_noise_mask""",
    json="image_reference video_reference audio_reference lora extra_params",
    repeated="input_references",
)
_EDIT_FORM = _form(
    text="""url url[] prompt model n size response_format output_format background output_compression stream user
        negative_prompt num_inference_steps guidance_scale guidance_scale_2 strength true_cfg_scale seed
        generator_device layers resolution bot_task sys_type system_prompt return_stage_metrics""",
    files="image image[] mask_image reference_image",
    json="lora",
    repeated="image image[] url url[]",
)
_VOICE_FORM = _form(text="name consent ref_text speaker_description speaker_embedding", files="audio_sample")

_GET = ("GET",)

PING = Route("/ping", ("GET", "POST"), monitoring=True)
METRICS = Route("/metrics", _GET, monitoring=True)
INVOCATIONS = Route("/invocations", lora=Lora.MODEL, decodes=True, any_body=True)
EXECUTION_PARAMETERS = Route("/execution-parameters", _GET)
ADAPTERS = Route("/adapters")
ADAPTER = Route("/adapters/{name}", ("DELETE",))
MODELS = Route("/v1/models", _GET)
OPENAPI = Route("/openapi.json", _GET)
CHAT = Route("/v1/chat/completions", lora=Lora.EITHER, renders=True)
COMPLETIONS = Route("/v1/completions", lora=Lora.MODEL, decodes=True, makes="text")
RESPONSES = Route("/v1/responses", lora=Lora.MODEL, decodes=True, makes="text")
MESSAGES = Route("/v1/messages", lora=Lora.MODEL, decodes=True, makes="text")
IMAGES = Route("/v1/images/generations", lora=Lora.FIELD, renders=True, makes="image")
EDITS = Route("/v1/images/edits", form=_EDIT_FORM, lora=Lora.FIELD, renders=True, cancels=False, makes="image")
VIDEO = Route("/v1/videos/sync", form=_VIDEO_FORM, lora=Lora.FIELD, renders=True, cancels=False, makes="video")
VIDEO_JOBS = Route("/v1/videos", ("POST", "GET"), form=_VIDEO_FORM, lora=Lora.FIELD, makes="video")
VIDEO_JOB = Route("/v1/videos/{video_id}", ("GET", "DELETE"), makes="video")
VIDEO_CONTENT = Route("/v1/videos/{video_id}/content", _GET, makes="video")
SPEECH = Route("/v1/audio/speech", renders=True, speaks=True, makes="audio")
SPEECH_BATCH = Route("/v1/audio/speech/batch", renders=True, speaks=True, makes="audio")
AUDIO = Route("/v1/audio/generate", renders=True, makes="audio")
VOICES = Route("/v1/audio/voices", ("POST", "GET"), form=_VOICE_FORM, makes="audio")
VOICE = Route("/v1/audio/voices/{name}", ("DELETE",), makes="audio")

ROUTES = (
    CHAT,
    Route("/v1/chat/completions/batch", lora=Lora.EITHER, renders=True),
    SPEECH,
    SPEECH_BATCH,
    AUDIO,
    VOICES,
    VOICE,
    IMAGES,
    EDITS,
    VIDEO,
    VIDEO_JOBS,
    VIDEO_JOB,
    VIDEO_CONTENT,
    COMPLETIONS,
    RESPONSES,
    Route("/v1/responses/{response_id}", _GET, makes="text"),
    Route("/v1/responses/{response_id}/cancel", makes="text"),
    MESSAGES,
    Route("/v1/messages/count_tokens", lora=Lora.MODEL),
    Route("/tokenize", lora=Lora.MODEL),
    Route("/detokenize", lora=Lora.MODEL),
    Route("/v1/realtime/sessions"),
    Route("/v1/realtime/sessions/{session_id}/step"),
    Route("/v1/realtime/sessions/{session_id}/reset"),
    Route("/v1/realtime/sessions/{session_id}/close"),
    Route("/v1/realtime/sessions/{session_id}/status", _GET),
    MODELS,
    OPENAPI,
    Route("/health", _GET, monitoring=True),
    Route("/version", _GET),
    Route("/load", _GET),
    PING,
    METRICS,
    INVOCATIONS,
    EXECUTION_PARAMETERS,
    ADAPTERS,
    ADAPTER,
)
OF_SAGEMAKER = (INVOCATIONS, EXECUTION_PARAMETERS, ADAPTERS, ADAPTER)

OPENPI = Route("/v1/realtime/robot/openpi", any_body=True)
SOCKETS = (
    Route("/v1/audio/speech/stream", speaks=True, makes="audio"),
    Route("/v1/realtime"),
    Route("/v1/realtime/video", lora=Lora.FIELD, renders=True, makes="video"),
    Route("/v1/video/chat/stream"),
    Route("/v1/duplex"),
    OPENPI,
)

FORM_DATA_ROUTES: frozenset[str] = frozenset(route.path for route in ROUTES if route.form)
WS_ALLOWED_PATHS: frozenset[str] = frozenset(route.path for route in SOCKETS)

# Unlisted paths are refused anyway. These get a 403 rather than a 404, because they exist.
_ADMIN = re.compile(
    r"/(v1/omni/.*|v1/(un)?load_lora_adapter|(start|stop)_profile|collective_rpc|sleep|wake_up|is_sleeping|pause|resume"
    r"|is_paused|abort_requests|reset_\w+_cache|\w*weight\w*|server_info|\w+_elastic_ep|fault_tolerance/.*)"
)


@lru_cache(maxsize=64)
def canonical(path: str) -> str:
    """The one spelling of a decoded path: it is both what is looked up and what the engine gets."""
    return posixpath.normpath("/" + path.lstrip("/"))


class RouteTable:
    def __init__(self, extra: Iterable[str] = ()) -> None:
        routes = {path: Route(path, ("POST", "GET", "DELETE"), any_body=True) for path in extra}
        routes |= {route.path: route for route in ROUTES}
        self._fixed = {path: route for path, route in routes.items() if "{" not in path}
        self._templates = [
            (re.compile(re.sub(r"\\{\w+\\}", "[^/]+", re.escape(path))), route)
            for path, route in routes.items()
            if "{" in path
        ]

    def find(self, path: str) -> Route:
        if route := self._fixed.get(path):
            return route
        for pattern, route in self._templates:
            if pattern.fullmatch(path):
                return route
        if _ADMIN.fullmatch(path):
            raise ForbiddenError(
                f"{quoted(path)} controls the engine and is closed to callers. OMNI_SM_EXTRA_ROUTES can open it."
            )
        if path in WS_ALLOWED_PATHS:
            raise NotFoundError(f"{path} is a WebSocket. Call it with InvokeEndpointWithBidirectionalStream.")
        known = ", ".join(route.path for route in ROUTES if route not in OF_SAGEMAKER)
        raise NotFoundError(f"Unknown route {quoted(path)}. OMNI_SM_EXTRA_ROUTES can add one. Known routes: {known}")


def route_table(settings: Settings) -> RouteTable:
    """Raises if a setting names a route that is not in it."""
    table = RouteTable(settings.extra_routes)
    named = [("OMNI_SM_WARMUP", request.route) for request in settings.warmup or ()]
    for variable, path in [("OMNI_SM_DEFAULT_ROUTE", settings.default_route), *named]:
        try:
            table.find(path or INVOCATIONS.path)
        except (ForbiddenError, NotFoundError) as error:
            raise SettingsError(f"{variable} cannot be used: {error}") from None
    return table


def check_method(route: Route, method: str) -> None:
    if method not in route.methods and method != "OPTIONS":  # the engine answers CORS preflights
        raise MethodNotAllowedError(
            f"{route.path} takes {' or '.join(route.methods)}, not {quoted(method)}. "
            "Through /invocations, choose with the custom attribute method=."
        )
