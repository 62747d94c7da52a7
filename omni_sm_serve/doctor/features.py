"""Checks which of the plugins' features fit the installed engine. That needs neither a GPU nor a model."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import msgspec

from omni_sm_serve.doctor.finding import Finding
from omni_sm_serve.errors import StartupError
from omni_sm_serve.plugin_api import MISSING_GUARDS_SETTING, FeatureStatus
from omni_sm_serve.settings import switched_on


def read_statuses() -> dict[str, FeatureStatus]:
    """Has another process import the engine and check each feature, as that import prints a lot and may crash."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "features.json")
        command = [sys.executable, "-P", "-m", "omni_sm_serve.plugins", str(file)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not file.exists():
            cause = done.stderr.strip().splitlines()[-1:] or [f"exit status {done.returncode}"]
            raise StartupError(f"they cannot be checked ({cause[0]:.300}).")
        return {status.name: status for status in msgspec.json.decode(file.read_bytes(), type=list[FeatureStatus])}


def check_features(statuses: dict[str, FeatureStatus]) -> Iterator[Finding]:
    for status in statuses.values():
        if not status.obstacle:
            text = "works" if status.is_needed else "not needed, as this engine has its own remedy"
            yield Finding("ok", status.name, text)
        elif status.guards and not switched_on(MISSING_GUARDS_SETTING):
            advice = f"It guards {status.guards}. {MISSING_GUARDS_SETTING}=true accepts the risk."
            yield Finding("fail", status.name, f"off, because {status.obstacle}. {advice}")
        else:
            yield Finding("warn", status.name, f"off, because {status.obstacle}.")
