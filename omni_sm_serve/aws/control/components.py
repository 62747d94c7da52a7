"""Finds and removes inference components. `deploy` makes none, but they may use its models or block a deletion."""

from omni_sm_serve.aws.control.account import Account, Description

KIND = "InferenceComponent"


def components_of(account: Account, endpoint: str, config: Description | None) -> list[Description]:
    """Returns the endpoint's components. It asks only if a variant has no model, as no other can host any."""
    if config is None or all("ModelName" in variant for variant in config["ProductionVariants"]):
        return []
    found = (account.describe(KIND, name) for name in account.names(KIND, EndpointNameEquals=endpoint))
    return [component for component in found if component]


def models_of(component: Description) -> list[str]:
    return [it["ModelName"] for it in _specifications(component) if "ModelName" in it]


def remove(account: Account, components: list[Description]) -> None:
    """Deletes the components and waits until they are gone. Adapters go first, as they block their base."""
    for adapters in (True, False):
        names = [it[f"{KIND}Name"] for it in components if _is_adapter(it) == adapters]
        for name in names:
            account.report(f"Removing the inference component {name}")
            account.delete(KIND, name)
        for name in names:
            account.wait_until_gone(KIND, name)


def _is_adapter(component: Description) -> bool:
    return any("BaseInferenceComponentName" in it for it in _specifications(component))


def _specifications(component: Description) -> list[Description]:
    return [component.get("Specification", {}), *component.get("Specifications", ())]
