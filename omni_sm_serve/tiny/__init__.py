"""Builds tiny models with real architectures and random weights: `python -m omni_sm_serve.tiny DIR [NAME ...]`.

They exercise the whole engine on a CPU, and their output is noise.
"""

import pkgutil
import shutil
from pathlib import Path

_BUILDERS = {
    "image": "diffusion:image",
    "klein": "diffusion:klein",
    "edit": "diffusion:edit",
    "video": "diffusion:video",
    "image-to-video": "diffusion:image_to_video",
    "speech": "diffusion:speech",
    "audio": "diffusion:audio",
    "tts": "tts:custom_voice",
    "tts-base": "tts:base",
    "omni": "chat:omni",
    "text": "chat:text",
}
NAMES = tuple(_BUILDERS)


def environment(folder: Path) -> dict[str, str]:
    """Returns the settings that serve the tiny model in `folder`, which has the model's name."""
    settings = {"OMNI_SM_CPU": "true", "OMNI_SM_MODEL_DIR": str(folder)}
    if folder.name in ("edit", "klein"):
        settings["SM_VLLM_DTYPE"] = "float32"
    if (folder / "deploy.yaml").exists():
        settings["SM_VLLM_DEPLOY_CONFIG"] = str(folder / "deploy.yaml")
    if (folder / "adapters").is_dir():
        settings["SM_VLLM_ENABLE_LORA"] = "true"
    return settings


def build(name: str, root: Path) -> Path:
    """Builds `root/name`, unless it exists. An interrupted build leaves no partial model under that name."""
    folder, draft = root / name, root / f".{name}.partial"
    if not folder.exists():
        import torch
        import transformers

        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        builder = pkgutil.resolve_name(f"{__name__}.{_BUILDERS[name]}")
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        builder(draft)
        draft.rename(folder)
    return folder
