"""Names and finds the configurations and models that `deploy` makes for an endpoint, and removes the unused ones."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import NamedTuple, Self

from omni_sm_serve.aws.control import components
from omni_sm_serve.aws.control.account import AWS_ERRORS, KINDS, Account, Description, is_denied

# A variable of the model holds `Previous`. Unlike a tag, it needs no further permission, and cannot be lost.
PREVIOUS = "PREVIOUS_REVISION"


class Previous(NamedTuple):
    """Names the configuration that an update replaced, and by its digest the image that was running."""

    config: str
    image: str | None = None

    @classmethod
    def noted_in(cls, variables: Mapping[str, str]) -> Self | None:
        words = variables.get(PREVIOUS, "").split()
        return cls(*words[:2]) if words else None

    def __str__(self) -> str:
        return " ".join(filter(None, self))


def new_name(endpoint: str) -> str:
    """Returns a name for an update's configuration and model. It ends in the time, so that names sort by age."""
    return f"{_prefix(endpoint)}{datetime.now(UTC):%y%m%d%H%M%S%f}"[:-3]


def is_ours(endpoint: str, name: str) -> bool:
    """Returns whether `name` is one that `deploy` gives to a configuration or model of the endpoint."""
    return name == endpoint or bool(re.fullmatch(rf"{_prefix(endpoint)}\d{{15}}", name))


def _prefix(endpoint: str) -> str:
    return f"{endpoint[:40]}-{hashlib.sha256(endpoint.encode()).hexdigest()[:6]}-"


def describe(account: Account, config_name: str | None) -> tuple[Description, Description]:
    """Returns a configuration and its first model. One that does not exist is an empty dict."""
    config = account.describe("EndpointConfig", config_name) if config_name else None
    model = next((account.describe("Model", model) for model in _models_of(config)), None)
    return config or {}, model or {}


def all_names(account: Account, endpoint: str) -> set[str]:
    """Returns the names of the endpoint's configurations and models.

    Those of updates, even interrupted ones, are included if the caller may list them.
    """
    found = {endpoint}
    try:
        for kind in ("EndpointConfig", "Model"):
            found.update(account.names(kind, NameContains=_prefix(endpoint)))
    except AWS_ERRORS as error:
        if not is_denied(error):
            raise
    return {name for name in found if is_ours(endpoint, name)}


def remove_unused(account: Account, names: Iterable[str]) -> list[str]:
    """Removes the named configurations and models that no endpoint uses, and returns the kinds that it removed.

    An endpoint needs both to add or replace an instance.
    """
    present = [
        (kind, name) for kind in ("EndpointConfig", "Model") for name in sorted(names) if account.describe(kind, name)
    ]
    try:
        users = _users(account) if present else {}
    except AWS_ERRORS as error:
        if not is_denied(error):
            raise
        left = ", ".join(dict.fromkeys(name for _, name in present))
        account.report(f"Leaving the configuration and model {left}, as another endpoint may use them. {error}")
        return []
    removed = []
    for kind, name in present:
        if user := users.get((kind, name)):
            account.report(f"Leaving the {KINDS[kind]} {name}: the endpoint {user} uses it")
        elif account.delete(kind, name):
            removed.append(KINDS[kind])
    return list(dict.fromkeys(removed))


def _users(account: Account) -> dict[tuple[str, str], str]:
    users: dict[tuple[str, str], str] = {}
    for name in account.names("Endpoint"):
        endpoint = account.describe("Endpoint", name) or {}
        for holder in (endpoint, endpoint.get("PendingDeploymentSummary", {})):
            if config_name := holder.get("EndpointConfigName"):
                config = account.describe("EndpointConfig", config_name)
                models = _models_of(config)
                for component in components.components_of(account, name, config):
                    models += components.models_of(component)
                users |= {("EndpointConfig", config_name): name} | {("Model", model): name for model in models}
    return users


def _models_of(config: Description | None) -> list[str]:
    variants = [
        variant for key in ("ProductionVariants", "ShadowProductionVariants") for variant in (config or {}).get(key, ())
    ]
    return [variant["ModelName"] for variant in variants if "ModelName" in variant]
