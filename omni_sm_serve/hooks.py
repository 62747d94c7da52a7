"""Runs the operator's own `before` and `after`, from the file that OMNI_SM_HOOKS names."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from omni_sm_serve.concurrency import on_hooks
from omni_sm_serve.errors import BadRequestError, RequestError, SettingsError
from omni_sm_serve.logs import log
from omni_sm_serve.protocol import jsoncodec, media
from omni_sm_serve.protocol.results import TEXT, drop_tokens, results_in
from omni_sm_serve.protocol.values import Blob, Fields, as_text
from omni_sm_serve.settings import Settings

__all__ = ["Media", "Refusal", "Request"]

_MODULE = "omni_sm_hooks"
_ALLOW_STREAMS = "ALLOW_UNCHECKED_STREAMS"


@dataclass(frozen=True)
class Request:
    """Describes a request to a hook. `before` may change `fields` in place."""

    route: str
    tenant: str | None
    fields: dict[str, Any]
    # In `before`, the adapter that the attributes or the header name. In `after`, the one that was used.
    adapter: str | None = None


@dataclass(frozen=True)
class Media:
    """Holds one result: a file, or a model's text as UTF-8."""

    content_type: str
    data: bytes


class Refusal(Exception):
    """A hook raises this to answer with a 400 and this message."""


@dataclass(frozen=True)
class Hooks:
    """Calls the hooks in threads of their own, and fails the request unless they end well."""

    before: Callable[[Request], object] | None = None
    after: Callable[[Media, Request], object] | None = None
    allows_streams: bool = True

    @classmethod
    def load(cls, settings: Settings) -> Self:
        """Runs the file. Raises SettingsError if it fails or has no usable hook."""
        if not settings.hooks:
            return cls()
        try:
            names = _run_file(settings.locate(settings.hooks))
        except (Exception, SystemExit) as error:
            raise SettingsError(f"OMNI_SM_HOOKS={settings.hooks} cannot be loaded: {error!r}") from error
        for name, parameters in (("before", ["request"]), ("after", ["media", "request"])):
            if name in names and not _is_plain_function(names[name], parameters):
                raise SettingsError(f"OMNI_SM_HOOKS: write {name} as a plain `def {name}({', '.join(parameters)})`.")
        if "before" not in names and "after" not in names:
            raise SettingsError(f"OMNI_SM_HOOKS={settings.hooks} defines neither before nor after.")
        return cls(names.get("before"), names.get("after"), "after" not in names or names.get(_ALLOW_STREAMS) is True)

    def check_stream(self) -> None:
        """Raises if a result may not go out in parts, as `after` would not see it."""
        if not self.allows_streams:
            raise BadRequestError(
                f"This server checks each result whole, and cannot stream one. Ask for no stream, or set "
                f"{_ALLOW_STREAMS} = True in the file of OMNI_SM_HOOKS.",
                param="stream",
            )

    async def run_before(self, request: Request) -> None:
        if self.before:
            await on_hooks(self._run_before, request)

    async def run_after(self, request: Request, content_type: str, body: bytes) -> bytes:
        """Returns the body once `after` has seen each result in it."""
        if self.after is None:
            return body
        if content_type.startswith(("text/event-stream", "application/zip")):
            raise BadRequestError("This server checks each result, and cannot do so in a stream or a zip file.")
        return await on_hooks(self._run_after, request, content_type, body)

    def _run_before(self, request: Request) -> None:
        request.fields.update(_with_text(request.fields))
        if _call("before", self.before, request) not in (None, request):
            raise _failure("before", "It must change request.fields in place, or raise Refusal, and return nothing.")

    def _run_after(self, request: Request, content_type: str, body: bytes) -> bytes:
        request = replace(request, fields=_with_text(request.fields))
        reply = jsoncodec.decode(body) if content_type.startswith("application/json") else None
        if not (slots := list(results_in(reply))):
            return self._changed(Media(content_type, body), request)
        has_changed_text = False
        for slot in slots:
            result = Media(*slot.read())
            slot.replace(result.content_type, data := self._changed(result, request))
            has_changed_text |= slot.is_text and data != result.data
        if has_changed_text:
            drop_tokens(reply)
        return b"".join(jsoncodec.encode(reply))

    def _changed(self, result: Media, request: Request) -> bytes:
        returned = _call("after", self.after, result, request)
        if returned is None or returned is result:
            return result.data
        if isinstance(returned, str) and result.content_type == TEXT:
            return returned.encode()
        is_file = media.sniff_type(result.data) == result.content_type
        if not isinstance(returned, bytes) or (is_file and media.sniff_type(returned) != result.content_type):
            raise _failure("after", f"It must return nothing, or the bytes of a new {result.content_type}.")
        return returned


def _run_file(path: str) -> Fields:
    """Runs the file as a module, and returns its names. An import would write a __pycache__ beside the model."""
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = path
    exec(compile(Path(path).read_bytes(), path, "exec"), vars(module))
    return vars(module)


def _is_plain_function(hook: Any, parameters: list[str]) -> bool:
    try:
        inspect.signature(hook).bind(*parameters)
    except (TypeError, ValueError):
        return False
    return not (inspect.iscoroutinefunction(hook) or inspect.isgeneratorfunction(hook))


def _call(name: str, hook: Any, *arguments: object) -> object:
    try:
        return hook(*arguments)
    except Refusal as refusal:
        raise BadRequestError(str(refusal) or f"The hook {name} has refused the request.") from None
    except BaseException:
        log.exception("The hook %s has raised an error.", name)
        raise _failure(name, "The log has the traceback.") from None


def _failure(name: str, more: str) -> RequestError:
    return RequestError(f"The hook {name} (OMNI_SM_HOOKS) has failed. {more}")


def _with_text(value: Any) -> Any:
    """Returns a copy in which each long string is a `str`, so that no filter overlooks one."""
    if isinstance(value, dict):
        return {key: _with_text(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return type(value)(map(_with_text, value))
    return as_text(value) if isinstance(value, Blob) else value
