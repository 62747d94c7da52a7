from typing import Annotated

import typer


def delete(
    name: Annotated[str, typer.Argument(help="The name that was given to deploy.")],
    region: Annotated[str | None, typer.Option(help="By default, AWS's configured one.")] = None,
) -> None:
    """Remove an endpoint with what deploy made for it, and wait until it is gone."""
    from omni_sm_serve import aws, progress
    from omni_sm_serve.aws import sdk

    region = sdk.open_session(region).region_name
    with progress.on_stderr() as report:
        removed = aws.delete(name, region=region, on_progress=report)
    print(
        f"Removed {name} from {region}: {', '.join(removed)}."
        if removed
        else f"{region} has nothing to remove for {name}."
    )
