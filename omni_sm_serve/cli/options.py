"""Holds what the options of several commands share."""

from typing import Annotated

import typer

Region = Annotated[str | None, typer.Option(help="The AWS region, if not the configured one.")]


def is_given(context: typer.Context, parameter: str) -> bool:
    """Returns whether the command line has the parameter, even with its default value."""
    return getattr(context.get_parameter_source(parameter), "name", "") != "DEFAULT"
