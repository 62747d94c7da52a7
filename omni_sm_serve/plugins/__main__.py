"""Writes the status of each feature on the installed engine to a JSON file, for `doctor`."""

import sys
from pathlib import Path

import msgspec

from omni_sm_serve.plugins import patching

Path(sys.argv[1]).write_bytes(msgspec.json.encode([status for *_, status in patching.examine(patching.features())]))
