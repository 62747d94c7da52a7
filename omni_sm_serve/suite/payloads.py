"""Builds a request from an entry's fields and the files that they name."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from omni_sm_serve import s3
from omni_sm_serve.aws import Request, sdk
from omni_sm_serve.errors import OmniError
from omni_sm_serve.protocol import jsoncodec, media
from omni_sm_serve.protocol.multipart import Part, write_multipart
from omni_sm_serve.protocol.values import Upload
from omni_sm_serve.suite.entries import FIXTURES, JSON
from omni_sm_serve.suite.results import SkipError


def with_fixtures(fields: Mapping[str, Any], folder: Path, region: str | None) -> dict[str, Any]:
    """Replaces each `*_s3` key by its file, in the field where the engine expects it.

    The engine would ignore such a key, and answer 200 without the voice or the image.
    """
    fetched = {name: value for name, value in fields.items() if name not in FIXTURES}
    for key in FIXTURES.keys() & fields.keys():
        name, source = FIXTURES[key], fields[key]
        data = _download(key, source, region) if source.startswith(s3.SCHEME) else _read(key, folder / source)
        kind = media.sniff_type(data)
        if kind is None:
            raise OmniError(f"{key}: {source} is not an image, audio or video file.")
        kind = media.type_in_field(name, kind)
        fetched[name] = Upload(name + media.suffix_for(kind), kind, [data])
    return fetched


def _read(key: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        raise SkipError(f"{key}: there is no file {path}.") from None
    except OSError as error:
        raise OmniError(f"{key}: cannot read {path}: {error.strerror}.") from None


def _download(key: str, location: str, region: str | None) -> bytes:
    session = sdk.open_session(region)
    bucket, name = s3.split(location)
    with sdk.configuring():
        client = s3.client(session)
    try:
        with contextlib.closing(client), s3.explained("read", bucket, name):
            return client.get_object(Bucket=bucket, Key=name)["Body"].read()
    except s3.TransferError as error:
        raise OmniError(f"{key}: cannot read {location}: {error.detail}") from None


def to_request(route: str, fields: Mapping[str, Any], content_type: str) -> Request:
    if content_type == JSON:
        return Request(route, b"".join(jsoncodec.encode({name: _inline(value) for name, value in fields.items()})))
    with_boundary, chunks = write_multipart(_parts(fields))
    return Request(route, b"".join(chunks), with_boundary.decode())


def _inline(value: Any) -> Any:
    if isinstance(value, Upload):
        return media.to_data_url(b"".join(value.chunks), value.content_type or media.UNKNOWN_TYPE)
    return value


def _parts(fields: Mapping[str, Any]) -> Iterator[Part]:
    for name, value in fields.items():
        repeated = isinstance(value, list) and all(isinstance(item, str) for item in value)
        for item in value if repeated else [value]:
            if item is not None:
                yield name, item if isinstance(item, str | Upload) else json.dumps(item)
