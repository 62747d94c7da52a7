"""Defines the one table of routes, and looks paths up in it."""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import Self

from omni_sm_serve.errors import ForbiddenError, MethodNotAllowedError, NotFoundError, SettingsError, quoted
from omni_sm_serve.protocol.fields import FIELDS, Body
from omni_sm_serve.protocol.speech_formats import SPEECH_FORMATS
from omni_sm_serve.settings import Settings


class Lora(Enum):
    """Says how the engine can be told to use an adapter on a route."""

    NEVER = auto()
    FIELD = auto()  # a `lora` object, for a diffusion stage
    MODEL = auto()  # a name in `model`, for an autoregressive stage
    EITHER = auto()  # whichever of the two suits the model


@dataclass(frozen=True)
class Form:
    """Lists the names of a form route's fields, by how each travels."""

    text: frozenset[str]
    files: frozenset[str]
    json: frozenset[str]
    repeated: frozenset[str]

    @classmethod
    def of(cls, body: Body) -> Self:
        own = {name: row for name, row in FIELDS.items() if body in row.bodies}
        text, files, json = (
            frozenset(name for name, row in own.items() if row.part == part) for part in ("text", "file", "json")
        )
        return cls(text, files, json, frozenset(name for name, row in own.items() if row.repeated))

    def knows(self, name: str) -> bool:
        return name in self.text or name in self.files or name in self.json


@dataclass(frozen=True)
class Formats:
    """Lists the file formats of a route's result."""

    # The request field that chooses one, and its value for each file suffix.
    field: str | None
    by_suffix: dict[str, str]


@dataclass(frozen=True)
class Dialogue:
    """Lists the message types of a socket after which the engine owes an answer, and those that complete an answer."""

    questions: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    # Whether each question gets its own answer. Otherwise one answers all so far.
    one_each: bool = False


@dataclass(frozen=True, eq=False)
class Route:
    """Describes a path of the engine or of the gateway, with all that the gateway needs to know of it."""

    path: str
    methods: tuple[str, ...] = ("POST",)
    # Which rows of the field table apply to it.
    body: Body | None = None
    # The fields that Hugging Face's `inputs` may stand for. It means the first that the body lacks.
    inputs: tuple[str, ...] = ()
    lora: Lora = Lora.NEVER
    # What a model must be able to make, for the route to fit it.
    makes: str | None = None
    # Set where the result is a file that `output=` can store.
    formats: Formats | None = None
    # On a diffusion model, a POST holds the GPU until the reply.
    renders: bool = False
    # On an autoregressive model, a POST generates tokens. So does every route that renders.
    decodes: bool = False
    # Whether the engine's own handler notices that the caller has left.
    cancels: bool = True
    # The body may be something other than JSON, and then passes unread.
    any_body: bool = False
    # It is served without an API key, and not logged.
    monitoring: bool = False
    dialogue: Dialogue = Dialogue()

    @cached_property
    def form(self) -> Form | None:
        """Returns the fields of a route on which the engine takes a multipart form."""
        return Form.of(self.body) if self.body in ("edits", "video", "voices") else None

    @property
    def is_chat(self) -> bool:
        return self.body in ("chat", "chat batch")

    @property
    def speaks(self) -> bool:
        """Says whether its fields may name a voice and hold a clip to clone."""
        return self.body in ("speech", "speech batch")

    @property
    def always_draws(self) -> bool:
        """Says whether its size and steps go to a diffusion stage on every model that serves it."""
        return self.body in ("images", "edits", "video", "video socket")


IMAGE_FORMATS = Formats("output_format", {"png": "png", "jpeg": "jpeg", "jpg": "jpeg", "webp": "webp"})
_SOUND = Formats("response_format", {name: name for name in ("wav", "mp3", "flac", "opus", "pcm")} | {"ogg": "opus"})
_SPEECH = Formats("response_format", {name: name for name in SPEECH_FORMATS} | {"ogg": "opus"})
_MP4 = Formats(None, {"mp4": "mp4"})
_GET = ("GET",)

PING = Route("/ping", ("GET", "POST"), monitoring=True)
METRICS = Route("/metrics", _GET, monitoring=True)
INVOCATIONS = Route("/invocations", lora=Lora.MODEL, decodes=True, any_body=True)
EXECUTION_PARAMETERS = Route("/execution-parameters", _GET)
ADAPTERS = Route("/adapters")
ADAPTER = Route("/adapters/{name}", ("DELETE",))
MODELS = Route("/v1/models", _GET)
MODEL = Route("/v1/models/{model:path}", _GET)
OPENAPI = Route("/openapi.json", _GET)
CHAT = Route("/v1/chat/completions", body="chat", lora=Lora.EITHER, renders=True)
COMPLETIONS = Route("/v1/completions", lora=Lora.MODEL, decodes=True, makes="text")
RESPONSES = Route("/v1/responses", lora=Lora.MODEL, decodes=True, makes="text")
MESSAGES = Route("/v1/messages", lora=Lora.MODEL, decodes=True, makes="text")
IMAGES = Route(
    "/v1/images/generations",
    body="images",
    inputs=("prompt",),
    lora=Lora.FIELD,
    makes="image",
    formats=IMAGE_FORMATS,
    renders=True,
)
EDITS = replace(IMAGES, path="/v1/images/edits", body="edits", inputs=("prompt", "image"), cancels=False)
VIDEO_JOBS = Route(
    "/v1/videos",
    ("POST", "GET"),
    body="video",
    inputs=("prompt", "input_reference"),
    lora=Lora.FIELD,
    makes="video",
    formats=_MP4,
)
VIDEO = replace(VIDEO_JOBS, path="/v1/videos/sync", methods=("POST",), renders=True, cancels=False)
VIDEO_JOB = Route("/v1/videos/{video_id}", ("GET", "DELETE"), makes="video")
VIDEO_CONTENT = Route("/v1/videos/{video_id}/content", _GET, makes="video", formats=_MP4)
SPEECH = Route("/v1/audio/speech", body="speech", inputs=("input",), makes="audio", formats=_SPEECH, renders=True)
SPEECH_BATCH = Route("/v1/audio/speech/batch", body="speech batch", makes="audio", renders=True)
AUDIO = Route("/v1/audio/generate", body="audio", inputs=("input",), makes="audio", formats=_SOUND, renders=True)
VOICES = Route("/v1/audio/voices", ("POST", "GET"), body="voices", makes="audio")
VOICE = Route("/v1/audio/voices/{name}", ("DELETE",), makes="audio")

ROUTES = (
    CHAT,
    Route("/v1/chat/completions/batch", body="chat batch", lora=Lora.EITHER, renders=True),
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
    MODEL,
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

_DUPLEX = Dialogue(
    ("response.create", "input.commit", "input_audio_buffer.commit"),
    ("response.done", "response.listen", "response.audio.done", "response.output_audio.done", "transcription.done"),
)
SPEECH_SOCKET = Route("/v1/audio/speech/stream", body="speech", makes="audio")
SOCKETS = (
    SPEECH_SOCKET,
    Route("/v1/realtime", dialogue=_DUPLEX),
    Route(
        "/v1/realtime/video",
        body="video socket",
        lora=Lora.FIELD,
        makes="video",
        renders=True,
        dialogue=Dialogue(("session.start",), ("session.done",)),
    ),
    Route("/v1/video/chat/stream", dialogue=Dialogue(("video.query",), ("response.audio.done", "session.done"))),
    Route("/v1/duplex", dialogue=_DUPLEX),
    # Its frames are not read, so they have no type, and each is answered with one.
    Route("/v1/realtime/robot/openpi", any_body=True, dialogue=Dialogue(("",), ("",), one_each=True)),
)

FORM_DATA_ROUTES: frozenset[str] = frozenset(route.path for route in ROUTES if route.form)
WS_ALLOWED_PATHS: frozenset[str] = frozenset(route.path for route in SOCKETS)

# Unlisted paths are refused anyway. These get a 403 rather than a 404, because they exist.
_ADMIN = re.compile(
    r"/(v1/omni/.*|v1/(un)?load_lora_adapter|(start|stop)_profile|collective_rpc|sleep|wake_up|is_sleeping|pause|resume"
    r"|is_paused|(inference/v1/)?abort_requests|reset_\w+_cache|\w*weight\w*|server_info|\w+_elastic_ep"
    r"|fault_tolerance/.*|kv_event_sources)"
)


@lru_cache(maxsize=64)
def canonical(path: str) -> str:
    """Returns the one spelling of a decoded path, which is both what is looked up and what the engine gets."""
    return posixpath.normpath("/" + path.lstrip("/"))


def _pattern(template: str) -> re.Pattern[str]:
    """Compiles a path in which `{name}` stands for one segment, and `{name:path}` for any number."""
    one_each = re.sub(r"\\{\w+\\}", "[^/]+", re.escape(template))
    return re.compile(re.sub(r"\\{\w+:path\\}", ".+", one_each))


class RouteTable:
    """Finds the route of a path, and refuses any path that is not listed."""

    def __init__(self, extra: Iterable[str] = ()) -> None:
        routes = {path: Route(path, ("POST", "GET", "DELETE"), any_body=True) for path in extra}
        routes |= {route.path: route for route in ROUTES}
        self._fixed = {path: route for path, route in routes.items() if "{" not in path}
        self._templates = [(_pattern(path), route) for path, route in routes.items() if "{" in path]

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
    """Builds the table with the extra routes. Raises if a setting names a route that is not in it."""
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
