"""Writes errors in the gateway's one JSON shape, and reads them from any of the engine's shapes."""

import json
import re
from http import HTTPStatus
from typing import Any

import msgspec

from omni_sm_serve.errors import EngineError
from omni_sm_serve.models import families
from omni_sm_serve.protocol import limits

# A stored voice is cached in the engine under its name with this suffix.
CACHED_VOICE_SUFFIX = re.compile(r"~[0-9a-f]{24}\b")

# Python 3.13 has renamed two statuses, and a type must not change with the interpreter.
_PHRASES = {it.value: it.phrase for it in HTTPStatus} | {413: "Request Entity Too Large", 422: "Unprocessable Entity"}
_MESSAGE_START = re.compile(r'"(?:message|detail|msg)"\s*:\s*"((?:[^"\\]|\\[^u]|\\u\w{4}){0,2048})')
_INLINE_MEDIA = re.compile(r"[A-Za-z0-9+/]{200,}=*")
# The two ways in which the engine prints what its validator found. Both quote the caller's value.
_DUMP = re.compile(r"\d+ validation errors?\b")
_PROBLEMS = (
    re.compile(
        r"""'loc': [(\['](?P<location>.*?)[)\]'], 'msg': (?P<quote>['"])(?P<problem>.*?)(?<!\\)(?P=quote)[,}]"""
    ),
    re.compile(r"^(?P<location>\S*)\n  (?P<problem>.*?) \[type=", re.MULTILINE),
)
# How vLLM ends its refusal of a request, such as a prompt that is too long.
_PARAMETER = re.compile(r"\(parameter=(\w+)[^()]*\)$")
_SAMPLING = re.compile(r"\b(temperature|top_p|top_k) must be ")  # 0.30 names no parameter for these
# The engine's list of voices has only the stored ones that were used lately, and may have other tenants'.
_ALL_VOICES = re.compile(r"(?:Supported|Available)(?: \w+)?: .*")
_SEE_LIST = "GET /v1/audio/voices lists the voices."
_CLEARER = {re.compile(theirs): ours for family in families() for theirs, ours in family.clearer_errors.items()}
_NO_FIELDS = ("body", "str", "int", "float", "bool", "none")
_SOURCE_LINE = re.compile(r'\s*File "[^"\n]*", line \d+.*', re.DOTALL)


def error_type(status: int) -> str:
    """Returns the one `type` of a status, as the engine has several for each. It is the status's name and "Error"."""
    return re.sub(r"\W|Error$", "", _PHRASES.get(status, "Server")) + "Error"


def error_fields(status: int, message: str, *, param: str | None = None) -> dict[str, Any]:
    """Returns the `error` object of `error_body`, for an event or a frame."""
    fields: dict[str, Any] = msgspec.json.decode(error_body(status, message, param=param))["error"]
    return fields


def error_body(status: int, message: str, *, param: str | None = None, **beside: str) -> bytes:
    """Returns an error's JSON, with the message cut so that SageMaker passes all of it on."""
    error = {"message": "", "type": error_type(status), "param": param and _clip(param, 100)}
    for length in range(limits.ERROR_BYTES, 0, -50):  # escapes make the length hard to predict
        body = msgspec.json.encode({"error": {**error, "message": _clip(message, length), "code": status}, **beside})
        if len(body) <= limits.ERROR_BYTES:
            break
    return body


def _clip(text: str, length: int) -> str:
    return (text if len(text) <= length else text[:length] + "...").encode(errors="replace").decode()


def engine_error(status: int, body: bytes) -> EngineError:
    """Parses an error reply of the engine. A 500 that really refuses the request becomes a 400."""
    message, param = _read(status, body)
    if status == 500 and (
        (refusal := _PARAMETER.search(message) or _SAMPLING.search(message)) or _DUMP.search(message)
    ):
        status, param = 400, refusal and refusal[1]
    param = param.removeprefix("body.") if isinstance(param, str) else None
    return EngineError(status, _clean_message(message), param)


def _clean_message(message: str) -> str:
    """Shortens a validator's dump to its findings, and removes source lines."""
    if _DUMP.search(message):
        found = (match for pattern in _PROBLEMS for match in pattern.finditer(message))
        problems = {_field_at(match["location"]): match["problem"].removeprefix("Value error, ") for match in found}
        plain = " ".join(f"{name}: {problem.rstrip('.')}." for name, problem in problems.items())
        message = plain or message
    return rewrite_for_caller(_SOURCE_LINE.sub("", message))


def rewrite_for_caller(message: str) -> str:
    """Rewords the engine's known errors, and replaces the names of cached voices by those that callers know."""
    for theirs, ours in _CLEARER.items():
        message = theirs.sub(ours, message)
    if CACHED_VOICE_SUFFIX.search(message):
        message = _ALL_VOICES.sub(_SEE_LIST, message)
    return CACHED_VOICE_SUFFIX.sub("", message)


def _field_at(location: str) -> str:
    """Returns the field that a validator's location names.

    A location also names each member of a union that was tried, as in messages.0.content.list[str].
    """
    steps = [step.strip(" '") for step in re.split(r"', |(?<=\d), |\.", location.rstrip(","))]
    return ".".join(step for step in steps if re.fullmatch(r"[a-z\d_]+", step) and step not in _NO_FIELDS) or "body"


def read_engine_error(status: int, body: bytes) -> str:
    return str(engine_error(status, body))


def _read(status: int, body: bytes) -> tuple[str, Any]:
    """Returns the message and the param of an error in any of the engine's shapes."""
    text = body.decode(errors="replace")
    try:
        error = json.loads(text)
    except (ValueError, RecursionError):
        start = _MESSAGE_START.search(text)  # JSON that was cut short
        error = start[1].replace("\\n", "\n").replace('\\"', '"') if start else text
    for wrapper in ("error", "detail"):
        if isinstance(error, dict) and error.get(wrapper):
            error = error[wrapper]
    if isinstance(error, list):  # FastAPI's validation errors
        error = "; ".join(_describe(item) for item in error)
    details = error if isinstance(error, dict) else {}
    message = _INLINE_MEDIA.sub("<data>", str(details.get("message") or error or "")).strip()
    return message or f"The engine answered {status} and gave no reason.", details.get("param")


def _describe(problem: Any) -> str:
    if isinstance(problem, dict) and isinstance(problem.get("loc"), list):
        return f"{'.'.join(map(str, problem['loc']))}: {problem.get('msg')}"
    return str(problem)
