"""Reads the hub's token from Secrets Manager, as anyone who may describe a SageMaker model can read its variables."""

import json
import re
from dataclasses import replace

from omni_sm_serve.engine.command import Command
from omni_sm_serve.errors import SettingsError, install_hint

_NAME = "HF_TOKEN"
_ARN = re.compile(r"arn:[\w-]+:secretsmanager:(?P<region>[a-z\d-]+):\d{12}:secret:\S+")


def resolved(command: Command) -> Command:
    """Returns the command with the token in place of its ARN, if it has one, and among the secrets to mask."""
    arn = command.environment.get(_NAME, "").strip()
    if not arn.startswith("arn:"):
        return command
    token = _token_in(_read(arn), arn)
    others = tuple(secret for secret in command.secrets if secret.strip() != arn)
    return replace(command, environment=command.environment | {_NAME: token}, secrets=(*others, token))


def _read(arn: str) -> str:
    if not (parts := _ARN.fullmatch(arn)):
        raise SettingsError(f"{_NAME} takes a token or arn:aws:secretsmanager:REGION:ACCOUNT:secret:NAME, not {arn}.")
    try:
        from boto3.session import Session
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError
    except ImportError:
        raise SettingsError(f"An ARN in {_NAME} needs boto3. {install_hint('aws')}") from None
    config = Config(connect_timeout=5, read_timeout=10, retries={"mode": "standard"})
    failed = f"{_NAME} could not be read from {arn}."
    try:
        client = Session(region_name=parts["region"]).client("secretsmanager", config=config)
        return str(client.get_secret_value(SecretId=arn).get("SecretString", ""))
    except ClientError as error:
        raise SettingsError(
            f"{failed} {str(error).rstrip('.')}. Reading it takes secretsmanager:GetSecretValue in the execution role, "
            "and kms:Decrypt if the secret has a key of your own."
        ) from None
    except (BotoCoreError, ValueError) as error:  # ValueError: a malformed endpoint URL
        raise SettingsError(
            f"{failed} {str(error).rstrip('.')}. In a VPC, Secrets Manager needs an endpoint or a NAT gateway; with "
            "network isolation it cannot be reached."
        ) from None


def _token_in(secret: str, arn: str) -> str:
    """Returns the token of a plain secret, or of the JSON that the console makes. No error may quote the secret."""
    try:
        token = json.loads(secret)
    except ValueError:
        token = secret
    if isinstance(token, dict):
        token = next(iter(token.values())) if len(token) == 1 else token.get(_NAME)
    if not isinstance(token, str) or not re.fullmatch(r"[\w.~+/=-]+", token := token.strip(), re.ASCII):
        raise SettingsError(
            f"{_NAME} cannot be used: {arn} holds no token. Store the token as plain text, or as JSON with one key or "
            f"with the key {_NAME}."
        )
    return token
