"""Reads the engine's OpenAPI document."""

from typing import Any

Schema = dict[str, Any]


def body_of(document: Schema, path: str) -> Schema:
    """Returns the schema of a POST's body, with its first reference followed, or {} if the document has none."""
    content = document.get("paths", {}).get(path, {}).get("post", {}).get("requestBody", {}).get("content", {})
    return next((_followed(document, kind.get("schema", {})) for kind in content.values()), {})


def field_names(document: Schema) -> dict[str, frozenset[str]]:
    """Returns the names of the body's fields for each path. Those of a batch's items appear as `items.NAME`."""
    names = {}
    for path in document.get("paths", {}):
        if fields := body_of(document, path).get("properties"):
            item = _followed(document, fields.get("items", {}).get("items", {}))
            names[path] = frozenset([*fields, *(f"items.{name}" for name in item.get("properties", ()))])
    return names


def component(document: Schema, reference: str) -> Schema:
    found: Schema = document.get("components", {}).get("schemas", {}).get(reference.rpartition("/")[2], {})
    return found


def _followed(document: Schema, schema: Schema) -> Schema:
    return component(document, schema["$ref"]) if "$ref" in schema else schema
