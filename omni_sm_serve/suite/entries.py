"""Defines a suite's entries, which are validated in full before anything runs."""

import abc
import difflib
import json
import math
import re
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    PlainValidator,
    ValidationInfo,
    field_validator,
    model_validator,
)

from omni_sm_serve import s3
from omni_sm_serve.errors import quoted
from omni_sm_serve.protocol.routes import canonical
from omni_sm_serve.suite.engine_flags import parse_flags
from omni_sm_serve.suite.smoke_rules import Rule, parse_rule
from omni_sm_serve.suite.workloads import WORKLOADS, Workload

JSON, MULTIPART = "application/json", "multipart/form-data"
# Maps each key that names a file to the field in which the engine expects that file.
FIXTURES = {"ref_audio_s3": "ref_audio", "image_s3": "input_reference"}
# These choose the machine and the image of a CI job.
_FLEET_KEYS = ("fleet", "runner_label", "customer_type")


def check_known(what: str, names: Iterable[object], known: Collection[str]) -> None:
    """Raises ValueError for the first name that is not in `known`, and suggests a close match."""
    for name in names:
        if name not in known:
            near = difflib.get_close_matches(str(name).lower(), known, 1, 0.8)
            hint = f"Did you mean {near[0]}?" if near else f"Known: {', '.join(known)}."
            raise ValueError(f"unknown {what} {quoted(name)}. {hint}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{quoted(key)} is given twice")
        found[key] = value
    return found


def _object(value: Any) -> dict[str, Any]:
    """Returns the object in JSON text, or a mapping that was written in the YAML itself."""
    if isinstance(value, str):
        try:
            value = json.loads(value, object_pairs_hook=_without_repeats, strict=False)
        except json.JSONDecodeError as error:
            raise ValueError(f"not JSON: {error.msg}, at {quoted(error.doc[error.pos :], 30)}") from None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object or a mapping")
    return value


def _form(text: str) -> dict[str, list[str] | str]:
    """Parses `a=1&b=2` without percent-decoding, as a prompt may hold a + or a %."""
    fields: dict[str, list[str]] = {}
    for pair in filter(None, text.strip().split("&")):
        name, equals, value = pair.partition("=")
        if not equals or not name.strip():
            raise ValueError(f"expected NAME=VALUE, not {quoted(pair)}. To send an &, write the request as a mapping")
        fields.setdefault(name.strip(), []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in fields.items()}


def _names_a_file(source: object) -> bool:
    """Returns whether `source` is an S3 object or a path, and not a URL of another scheme."""
    if not isinstance(source, str):
        return False
    if not source.startswith(s3.SCHEME):
        return bool(re.fullmatch(r"(?!\w+:)[^\n\0]+", source))
    try:
        _, key = s3.split(source)
    except s3.LocationError:
        return False
    return bool(key)


def _check_fixtures(fields: dict[str, Any]) -> dict[str, Any]:
    if re.search(r"[\ud800-\udfff]", json.dumps(fields, ensure_ascii=False)):
        raise ValueError("it holds half of a surrogate pair. Write the character itself")
    check_known("file key", (key for key in fields if key.endswith("_s3")), FIXTURES)
    for key in FIXTURES.keys() & fields.keys():
        if not _names_a_file(fields[key]):
            raise ValueError(f"{key} must be s3://BUCKET/KEY or a file's path, not {quoted(fields[key])}")
        if FIXTURES[key] in fields:
            raise ValueError(f"give {key} or {FIXTURES[key]}, not both")
    return fields


def _route(text: str) -> str:
    if not re.fullmatch(r"[\w./~?=&%-]+", text, re.ASCII):
        raise ValueError(f"expected a path such as /v1/audio/speech, not {quoted(text)}")
    path, mark, query = text.partition("?")
    return canonical(path) + mark + query


def _content_type(text: str) -> str:
    kind = text.partition(";")[0].strip().lower()
    check_known("content type", [kind], (JSON, MULTIPART))
    return kind


def _benchmark_type(text: str) -> str:
    check_known("type", [text], WORKLOADS)
    return text


def _threshold(key: str, value: Any) -> float:
    try:
        number = math.nan if isinstance(value, bool) else float(value)  # YAML reads 1e4 as text
    except (TypeError, ValueError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{key} must be a number, 0 or more, not {quoted(value)}")
    return number


_Route = Annotated[str, AfterValidator(_route)]
_Fields = Annotated[dict[str, JsonValue], AfterValidator(_check_fixtures)]


class Entry(BaseModel, abc.ABC):
    """Holds the keys that smoke and benchmark entries share."""

    model_config = ConfigDict(frozen=True, strict=True)
    section: ClassVar[str]

    name: str = Field(min_length=1)
    s3_model: str = ""
    extra_args: Annotated[dict[str, list[str]], PlainValidator(lambda text: parse_flags(str(text or "")))] = {}

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, written: Any) -> Any:
        if not isinstance(written, dict):
            raise ValueError("expected a mapping with a name")
        check_known("key", written, [*(field.alias or name for name, field in cls.model_fields.items()), *_FLEET_KEYS])
        return written

    @property
    def model(self) -> str:
        """Returns the name of the model's folder under --models."""
        return re.sub(r"\.(tar\.gz|tgz|tar)$", "", PurePosixPath(self.s3_model).name) or self.name

    @property
    @abc.abstractmethod
    def request(self) -> dict[str, Any]:
        """Returns the fields to send, with fixtures not yet fetched."""

    @abc.abstractmethod
    def summary(self) -> dict[str, str]:
        """Returns the columns that --list shows besides the entry's name and model."""


class SmokeEntry(Entry):
    section = "smoke-test"

    route: _Route
    content_type: Annotated[str, AfterValidator(_content_type)] = JSON
    test_request: _Fields
    rule: Annotated[Rule, PlainValidator(parse_rule)] = Field(alias="validate")

    @field_validator("test_request", mode="before")
    @classmethod
    def _read_request(cls, value: Any, info: ValidationInfo) -> Any:
        if info.data.get("content_type") == MULTIPART and isinstance(value, str) and not value.lstrip().startswith("{"):
            return _form(value)
        return _object(value)

    @property
    def request(self) -> dict[str, Any]:
        return self.test_request

    def summary(self) -> dict[str, str]:
        return {"route": self.route, "requires": str(self.rule)}


class BenchConfig(BaseModel):
    model_config = ConfigDict(frozen=True)

    concurrency: int = Field(1, ge=1, le=1024)
    num_prompts: int = Field(8, ge=1)
    thresholds: dict[str, float]
    request: _Fields


class BenchEntry(Entry):
    section = "benchmark"

    benchmark_type: Annotated[str, AfterValidator(_benchmark_type)]
    own_route: _Route | None = Field(None, alias="route")
    benchmark_config: BenchConfig

    @field_validator("benchmark_config", mode="before")
    @classmethod
    def _sort_config(cls, value: Any, info: ValidationInfo) -> Any:
        """Splits the file's flat benchmark_config into the load, the thresholds and the request."""
        if (kind := info.data.get("benchmark_type")) is None:
            raise ValueError("cannot be read without a benchmark_type")
        config, workload = _object(value), WORKLOADS[kind]
        limits, load = [metric.threshold_key for metric in workload.metrics], ("concurrency", "num_prompts")
        check_known(f"{kind} setting or threshold", config, [*limits, *load, *workload.fields, "extra_body"])
        request = {key: config[key] for key in workload.fields if key in config}
        if str(request.get("model")).startswith("/"):  # one CI job's mount path, which other servers refuse
            del request["model"]
        request |= _object(config.get("extra_body", {}))
        if misplaced := [key for key in (*limits, *load) if key in request]:
            raise ValueError(f"{misplaced[0]} belongs beside extra_body, not in it")
        if kind == "tts-base" and not request.keys() & {"ref_audio", "ref_audio_s3"}:
            raise ValueError("tts-base clones a voice, so it needs ref_audio_s3")
        if request.get("response_format") == "pcm":
            raise ValueError("response_format: pcm has no header, so its seconds cannot be counted. Use wav")
        thresholds = {key: _threshold(key, config[key]) for key in limits if key in config}
        return {key: config[key] for key in load if key in config} | {"thresholds": thresholds, "request": request}

    @property
    def workload(self) -> Workload:
        return WORKLOADS[self.benchmark_type]

    @property
    def route(self) -> str:
        return self.own_route or self.workload.route

    @property
    def request(self) -> dict[str, Any]:
        return self.benchmark_config.request

    def summary(self) -> dict[str, str]:
        limits = self.benchmark_config.thresholds
        return {"type": self.benchmark_type, "requires": " ".join(f"{key}={limits[key]:.12g}" for key in limits)}
