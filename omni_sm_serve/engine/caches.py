"""Moves the caches to /tmp on SageMaker, where that is the large volume and the home directory is on a small disk."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

_XDG = "XDG_CACHE_HOME"
_FOLDER = "/tmp/omni-sm-cache"
_OURS = "omni-sm-serve"
_ROOT = Path("/")


class _Cache(NamedTuple):
    variable: str
    # Where it is by default, in the home directory.
    default: str
    # The other variables that decide where it is.
    also: tuple[str, ...] = ()


# XDG_CACHE_HOME would move several at once, and so hide any of them that has files. Inductor's is in /tmp by default.
_CACHES = (
    _Cache("HF_HOME", ".cache/huggingface", (_XDG,)),
    # This one moves alone if HF_HOME has to stay for something else, such as a token.
    _Cache("HF_HUB_CACHE", ".cache/huggingface/hub", (_XDG, "HF_HOME", "HUGGINGFACE_HUB_CACHE")),
    _Cache("MODELSCOPE_CACHE", ".cache/modelscope"),
    _Cache("VLLM_CACHE_ROOT", ".cache/vllm", (_XDG,)),
    _Cache("VLLM_ASSETS_CACHE", ".cache/vllm/assets", (_XDG,)),
    _Cache("TORCH_HOME", ".cache/torch", (_XDG,)),
    _Cache("TORCH_EXTENSIONS_DIR", ".cache/torch_extensions", (_XDG,)),
    _Cache("TRITON_HOME", ".triton"),
    _Cache("FLASHINFER_WORKSPACE_BASE", ".cache/flashinfer"),
    _Cache("TILELANG_CACHE_DIR", ".tilelang"),
    _Cache("TVM_FFI_CACHE_DIR", ".cache/tvm-ffi"),
    _Cache("CUDA_CACHE_PATH", ".nv/ComputeCache"),
)


def moved(environ: Mapping[str, str], root: Path = _ROOT) -> dict[str, str]:
    """Returns the variables that move each cache which the user has not placed, filled or mounted."""
    mounts, variables = _mounts(root), dict[str, str]()
    for cache in _CACHES if _is_sagemaker(root, mounts) else ():
        is_placed = any(environ.get(name) or name in variables for name in (cache.variable, *cache.also))
        if not is_placed and not _is_in_use(_home(environ) / cache.default, root, mounts):
            variables[cache.variable] = f"{_FOLDER}/{cache.variable.lower()}"
    return variables


def own_folder(environ: Mapping[str, str], root: Path = _ROOT) -> Path:
    """Returns the folder for the compiled code that comes from the store."""
    if chosen := environ.get(_XDG):
        return Path(chosen, _OURS)
    default, mounts = _home(environ) / ".cache" / _OURS, _mounts(root)
    return Path(_FOLDER, _OURS) if _is_sagemaker(root, mounts) and not _is_in_use(default, root, mounts) else default


def _home(environ: Mapping[str, str]) -> Path:
    return Path(environ.get("HOME") or os.path.expanduser("~"))


def _mounts(root: Path) -> dict[Path, str]:
    """Returns the type of the file system at each mount point."""
    try:
        rows = [line.split() for line in (root / "proc/mounts").read_text(errors="replace").splitlines()]
    except OSError:
        return {}
    return {root / row[1].lstrip("/"): row[2] for row in rows}


def _is_sagemaker(root: Path, mounts: Mapping[Path, str]) -> bool:
    """Says whether this is a container with /opt/ml and a disk at /tmp, as SageMaker sets no variable to tell it by."""
    is_container = mounts.get(root) == "overlay" or os.getpid() == 1
    has_volume = mounts.get(root / "tmp", "tmpfs") != "tmpfs" and os.access(root / "tmp", os.W_OK)
    return is_container and has_volume and os.path.isdir(root / "opt/ml")


def _is_in_use(folder: Path, root: Path, mounts: Mapping[Path, str]) -> bool:
    """Says whether a folder has to do with a mount, or holds more than the empty files that an import leaves."""
    folder = Path(os.path.realpath(folder))
    if any(folder.is_relative_to(mount) or mount.is_relative_to(folder) for mount in mounts.keys() - {root}):
        return True
    paths = (os.path.join(parent, name) for parent, folders, files in os.walk(folder) for name in folders + files)
    return any(os.path.islink(path) or (os.path.isfile(path) and os.path.getsize(path)) for path in paths)
