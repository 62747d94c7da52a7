"""What all users of S3 share. boto3 is optional, and is not imported here."""

from importlib.util import find_spec

from omni_sm_serve.errors import SettingsError
from omni_sm_serve.settings import Settings


def check_installed(settings: Settings) -> None:
    if settings.s3_prefixes and not find_spec("boto3"):
        raise SettingsError("OMNI_SM_S3_PREFIXES needs boto3. Install this package with its extra `aws`.")
