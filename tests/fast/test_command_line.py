"""Both of these break where typer is older than the click that it is installed with."""

import pytest
import typer
from typer.testing import CliRunner

from omni_sm_serve.cli import app


@pytest.mark.parametrize("command", ["", *typer.main.get_command(app).commands])
def test_help(command):
    result = CliRunner().invoke(app, [*command.split(), "--help"])
    assert (result.exit_code, "Usage" in result.output) == (0, True), result.exception


def test_missing_argument_is_a_usage_error():
    result = CliRunner().invoke(app, ["invoke"])
    assert (result.exit_code, "Missing argument" in result.output) == (2, True), result.exception
