"""Decides which of a model's files the engine never loads. A file that no rule here is sure of is kept."""

import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

_TO_LOOK_AT = (".md", ".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".mp4", ".webm", ".ipynb")
_LEGAL = re.compile(r"licen[sc]e|notice|copying", re.IGNORECASE)
_LITTER = ("__pycache__", "__MACOSX", "Thumbs.db", "desktop.ini")
_OF_TRAINING = re.compile(r"checkpoint-\d+/.*|(.*/)?(training_args\.bin|optimizer\.(bin|pt)|rng_state(_\d+)?\.pth)")
_OF_OTHER_FRAMEWORKS = re.compile(r"(diffusion_)?flax_model\W.*|tf_model\W.*|rust_model\.ot|openvino_model\.(bin|xml)")
_VARIANT = re.compile(r"\.(fp16|bf16|fp32|non_ema)(?=[.-])")
# These are the names under which transformers and diffusers save weights, shards and their indexes.
_SAVED = re.compile(r"(diffusion_pytorch_|pytorch_)?model(-\d+-of-\d+)?\.(?P<format>safetensors|bin)(\.index\.json)?")
_DENOISERS = ("transformer", "unet")


def left_out(names: Collection[str], copies: Collection[str]) -> dict[str, str]:
    """Returns the reason for each file that is not needed. `copies` are the `redundant_files` of the model's family."""
    formats = {(str(path.parent), _format(path.name)) for path in map(PurePosixPath, names) if path.suffix != ".json"}
    has_denoiser = any((folder, "safetensors") in formats for folder in _DENOISERS)
    reasons = {name: _reason(PurePosixPath(name), formats, copies if has_denoiser else ()) for name in names}
    return {name: reason for name, reason in reasons.items() if reason}


def is_litter(name: str) -> bool:
    return any(part.startswith(".") or part in _LITTER for part in name.split("/"))


def _reason(path: PurePosixPath, formats: set[tuple[str, str | None]], copies: Collection[str]) -> str | None:
    def has(kind: str | None) -> bool:
        return kind is not None and (str(path.parent), kind) in formats

    plain = _VARIANT.sub("", path.name)
    if is_litter(str(path)):
        return "hidden and system files"
    if path.suffix.lower() in _TO_LOOK_AT and not _LEGAL.search(path.name):
        return "documents and pictures"
    if _OF_TRAINING.fullmatch(str(path)):
        return "the state of training"
    if _OF_OTHER_FRAMEWORKS.fullmatch(path.name) and (has("safetensors") or has("bin")):
        return "weights for other frameworks"
    if _format(plain) == "bin" and plain.startswith(("pytorch_", "diffusion_")) and has("safetensors"):
        return ".bin beside .safetensors"
    if plain != path.name and has(_format(plain)):
        return "variants of weights, such as fp16"
    if "lora" not in path.name.lower() and any(fnmatchcase(str(path), pattern) for pattern in copies):
        return "single-file copies of the pipeline's weights"
    return None


def _format(name: str) -> str | None:
    saved = _SAVED.fullmatch(name)
    return saved["format"] if saved else None
