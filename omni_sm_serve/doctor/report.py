"""Runs all checks, and formats their findings."""

import os
import platform
from collections.abc import Iterator

from omni_sm_serve import __version__
from omni_sm_serve.doctor import features
from omni_sm_serve.doctor.configuration import check_configuration
from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.doctor.gpus import check_gpus
from omni_sm_serve.doctor.installed import torch_build
from omni_sm_serve.engine_info import engine_version
from omni_sm_serve.errors import StartupError, install_hint
from omni_sm_serve.settings import cpu_requested


def examine() -> Iterator[Finding]:
    version, build, statuses = engine_version(), torch_build(), {}
    yield Finding("ok", "omni-sm-serve", f"{__version__} on Python {platform.python_version()}")
    if version:
        from omni_sm_serve.doctor.stack import check_stack  # needs `packaging`, which comes with the engine

        yield from check_stack(version, build)
        try:
            yield from features.check_features(statuses := features.read_statuses())
        except StartupError as error:
            yield Finding("fail", "features", str(error))
    else:
        yield Finding("fail", "vllm-omni", f"not installed, and `serve` needs it. {install_hint('engine')}")
    if cpu_requested():
        yield Finding("ok", "GPU", "not used, as OMNI_SM_CPU is true")
    else:
        yield from check_gpus(build)
    yield from check_configuration(os.environ, version or "", statuses)


def render(findings: list[Finding]) -> str:
    """Formats each finding as one unwrapped line, so that the command can be copied and a build log searched."""
    width = max(len(finding.subject) for finding in findings)
    return "\n".join(f"{finding.level:<4}  {finding.subject:<{width}}  {finding.text}" for finding in findings)
