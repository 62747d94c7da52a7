"""Lists the features that need a newer SDK than the extra `aws` asks for.

The extra's bounds are low because other packages, such as aioboto3 and Pipecat, hold AWS's SDKs at older versions.
"""

import functools
import re
from dataclasses import dataclass
from importlib import metadata

from omni_sm_serve.errors import UndeliveredError


@dataclass(frozen=True)
class Feature:
    """Names a feature, and the first version of a package that has it."""

    name: str
    package: str
    version: str
    # What to ask pip for, at the same version.
    install: str
    # A sentence on what works with an older version.
    alternative: str

    @property
    def is_available(self) -> bool:
        return _numbers(_installed(self.package) or "") >= _numbers(self.version)

    def require(self) -> None:
        if not self.is_available:
            found = _installed(self.package) or "none"
            raise UndeliveredError(
                f"{self.name} needs {self.package} {self.version} or newer, and {found} is installed. "
                f'Run: pip install "{self.install}>={self.version}". {self.alternative}'
            )


INLINE_ASYNC = Feature(
    "An async request without --s3-input",
    "botocore",
    "1.43.29",
    install="boto3",
    alternative="With --s3-input, which is s3_input= in Python, any version works.",
)
POOLS = Feature(
    "A list of instance types", "botocore", "1.43.29", install="boto3", alternative="One type works with any version."
)
# An SDK leaves out the members of a description that it does not know, and an update would then drop them.
UPDATE = Feature(
    "An update or rollback",
    "botocore",
    "1.45.8",
    install="boto3",
    alternative="If another package holds it back, install the command in an environment of its own.",
)
BIDIRECTIONAL = Feature(
    "A bidirectional stream",
    "aws-sdk-sagemaker-runtime-http2",
    "0.12",
    install="aws-sdk-sagemaker-runtime-http2[awscrt]",
    alternative="If another package holds it back, run `omni-sm-serve proxy` from an environment of its own.",
)


@functools.cache
def _installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
