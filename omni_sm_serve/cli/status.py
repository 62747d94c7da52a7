from typing import Annotated

import typer


def status(
    name: Annotated[str, typer.Argument(help="An endpoint's name.")],
    region: Annotated[str | None, typer.Option(help="By default, AWS's configured one.")] = None,
) -> None:
    """Show an endpoint's state, instances, image and model. Exits with 1 unless it is in service."""
    from omni_sm_serve.aws.control.commands import open_account

    account = open_account(name, region)
    from omni_sm_serve.aws.control.account import failing_as
    from omni_sm_serve.aws.control.live import LiveEndpoint

    with failing_as(f"describe {name}"):
        facts = LiveEndpoint.read(account, name, account.describe("Endpoint", name)).summary()
    for subject, value in facts.items():
        print(f"{subject:<15} {value}")
    raise typer.Exit(0 if facts["status"] == "InService" else 1)
