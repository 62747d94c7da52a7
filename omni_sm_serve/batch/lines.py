"""Reads the file of requests. An invalid line records its problem, and does not affect the others."""

import hashlib
import io
import json
import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni_sm_serve.aws.runtime.bodies import attach_files, file_named, to_json
from omni_sm_serve.aws.runtime.transport import Request
from omni_sm_serve.errors import BadRequestError, InvocationError, quoted
from omni_sm_serve.protocol.attributes import one_tenant, parse_attributes
from omni_sm_serve.protocol.routes import canonical
from omni_sm_serve.settings import inside

_UNDECODED = re.compile(r"[\x00\udc80-\udcff]")
_NAME_CHARS = 60
_ONE_EACH = "Write each request as one object on one line."


@dataclass
class Line:
    """Holds one parsed request of the file, or the problem that makes it invalid."""

    number: int
    id: str | int | None = None
    route: str = ""
    attributes: str = ""
    # This is the S3 object that the request writes, if it names a single one.
    output: str | None = None
    body: dict[str, Any] = field(default_factory=dict)
    # The key identifies the request by its content, so it survives a move to another line.
    key: str = ""
    # Its result files get this name, and a suffix.
    name: str = ""
    problem: str | None = None


def read_lines(file: Path, route: str, attributes: str, component: str | None, tenant: str | None = None) -> list[Line]:
    texts = _read_text(file).split("\n")
    reader = _LineReader(route, attributes, component, tenant, (Path.cwd().resolve(), file.parent.resolve()))
    lines = [reader.read(number, text) for number, text in enumerate(texts, 1) if text.strip(" \t\0\x1a")]
    if not lines:
        raise InvocationError(f"{file} holds no request.")
    return lines


def _read_text(file: Path) -> str:
    """Reads the file as `json` would. Bytes that are not UTF-8 become surrogates, so that only their line fails."""
    try:
        data = file.read_bytes()
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), "surrogateescape").read()
    except OSError as error:
        raise InvocationError(f"Could not read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise InvocationError(f"{file} cannot be decoded as UTF-8 or UTF-16. Save the file as UTF-8.") from None


class _LineReader:
    def __init__(
        self, route: str, attributes: str, component: str | None, tenant: str | None, folders: tuple[Path, ...]
    ) -> None:
        self._folders = folders
        self._component = [component] if component else []
        self._route = route
        self._tenant = tenant
        self._attributes = attributes
        self._numbers: dict[str, int] = {}
        self._outputs: dict[str, int] = {}
        self._repeats: Counter[str] = Counter()

    def read(self, number: int, text: str) -> Line:
        line = Line(number)
        try:
            self._fill(line, _parse_object(text))
        except (InvocationError, BadRequestError) as error:
            line.problem = str(error)
        except RecursionError:
            line.problem = "The line is nested too deeply."
        return line

    def _fill(self, line: Line, fields: dict[str, Any]) -> None:
        line.id = self._unused_id(fields.pop("id", None), line.number)
        path, mark, query = (_text(fields, "route") or self._route).partition("?")
        line.route = path and canonical(path) + mark + query
        output = _text(fields, "output")
        if output and '"' in output:
            raise InvocationError("output cannot hold a double quote.")
        tenant = one_tenant(self._tenant, _text(fields, "tenant"))
        own = (output and f'output="{output}"', tenant and f"tenant={tenant}")
        line.attributes = ",".join(filter(None, (self._attributes, *own)))
        self._claim_output(line)
        line.body = attach_files(fields, locate=self._allowed_file)
        header = Request(line.route, attributes=line.attributes).custom_attributes
        request = json.dumps([line.id, header, json.loads(to_json(line.body)), *self._component], sort_keys=True)
        digest = _digest(request)
        self._repeats[digest] += 1  # without a seed, a repeated line asks for another result
        line.key = _digest(f"{digest}{self._repeats[digest]}")
        line.name = f"{line.number:05}~{line.key[:8]}" if line.id is None else _file_name(str(line.id))

    def _allowed_file(self, value: str) -> Path:
        """Returns the file that "@FILE" names. A batch file may come from anyone, so it cannot send just any file."""
        if inside(str(path := file_named(value)), self._folders) is None:
            raise InvocationError(
                f"{quoted(value)} is outside the current folder and the batch file's. Copy it into one of them, or "
                "run the command from a folder above it."
            )
        return path

    def _claim_output(self, line: Line) -> None:
        output = parse_attributes(line.attributes).output
        if not output or output.endswith("/"):
            return
        if (first := self._outputs.setdefault(output, line.number)) != line.number:
            raise InvocationError(
                f"Its output would overwrite that of line {first}. Give each its own, or end it with / as a folder."
            )
        line.output = output

    def _unused_id(self, given: Any, number: int) -> str | int | None:
        if given is None:
            return None
        if type(given) not in (str, int) or given == "":
            raise InvocationError("id must be a whole number, or text that is not empty.")
        if (first := self._numbers.setdefault(str(given), number)) != number:
            raise InvocationError(f"The id {quoted(given)} is also that of line {first}.")
        return given if isinstance(given, int) else str(given)


def _parse_object(text: str) -> dict[str, Any]:
    if _UNDECODED.search(text):
        raise InvocationError("The line cannot be decoded as UTF-8 or UTF-16. Save the file as UTF-8.")
    try:
        fields = json.loads(text.removeprefix("\ufeff"))  # concatenated files each bring a BOM
    except ValueError as error:
        problem = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InvocationError(f"The line is not JSON: {problem}. {_ONE_EACH}") from None
    if not isinstance(fields, dict):
        raise InvocationError(f"The line is not a JSON object. {_ONE_EACH}")
    return fields


def _text(fields: dict[str, Any], name: str) -> str | None:
    value = fields.pop(name, None)
    if not isinstance(value, str | None):
        raise InvocationError(f"{name} must be a string.")
    return value and value.strip()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:32]


def _file_name(line_id: str) -> str:
    """Returns a file name that no other id gets, even where the file system ignores letter case."""
    plain = re.sub(r"[^a-z0-9_-]|^-", "_", line_id.lower())[:_NAME_CHARS]
    return plain if plain == line_id else f"{plain}~{_digest(line_id)[:8]}"
