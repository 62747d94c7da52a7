"""Finds the configurations and models that `deploy` has made for an endpoint, and removes the unused ones."""

from collections.abc import Iterable

from omni_sm_serve.aws.control.account import AWS_ERRORS, KINDS, Account, Description, is_denied
from omni_sm_serve.aws.control.update_calls import is_ours, revision_prefix


def all_names(account: Account, endpoint: str) -> set[str]:
    """Returns the names of the endpoint's configurations and models.

    Those of updates, even interrupted ones, are included if the caller may list them.
    """
    found = {endpoint}
    try:
        for kind in ("EndpointConfig", "Model"):
            found.update(account.names(kind, NameContains=revision_prefix(endpoint)))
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
    users = {}
    for name in account.names("Endpoint"):
        endpoint = account.describe("Endpoint", name) or {}
        for holder in (endpoint, endpoint.get("PendingDeploymentSummary", {})):
            if config := holder.get("EndpointConfigName"):
                users["EndpointConfig", config] = name
                users |= {("Model", model): name for model in models_of(account.describe("EndpointConfig", config))}
    return users


def models_of(config: Description | None) -> list[str]:
    variants = [
        variant for key in ("ProductionVariants", "ShadowProductionVariants") for variant in (config or {}).get(key, ())
    ]
    return [variant["ModelName"] for variant in variants if "ModelName" in variant]
