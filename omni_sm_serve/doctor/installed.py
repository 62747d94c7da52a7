"""Reads facts about installed packages without importing them."""

import runpy
from dataclasses import dataclass
from importlib import metadata


@dataclass(frozen=True)
class TorchBuild:
    """Holds the version of CUDA or ROCm that torch was built for. A CPU build has neither."""

    cuda: str | None = None
    rocm: str | None = None

    @property
    def cuda_major(self) -> int | None:
        return int(self.cuda.partition(".")[0]) if self.cuda else None


def version_of(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def torch_build() -> TorchBuild:
    try:
        facts = runpy.run_path(str(metadata.distribution("torch").locate_file("torch/version.py")))
    except (metadata.PackageNotFoundError, OSError):
        return TorchBuild()
    return TorchBuild(facts.get("cuda"), facts.get("hip"))
