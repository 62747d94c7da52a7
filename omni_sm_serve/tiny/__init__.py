"""Builds tiny models with real architectures and random weights: `python -m omni_sm_serve.tiny DIR [NAME ...]`.

They exercise the whole engine on a CPU, and their output is noise.
"""

import pkgutil
import shutil
from pathlib import Path

BUILDERS = {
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
    "video-pair": "diffusion:video_pair",
    "ernie": "ernie:ernie",
    "vace": "vace:vace",
    "qwen-image": "qwen_image:generate",
    "qwen-image-edit": "qwen_image:edit",
    "z-image": "z_image:z_image",
    "bagel": "bagel:bagel",
    "cosyvoice3": "cosyvoice3:cosyvoice3",
}
NAMES = tuple(BUILDERS)
# They need it, or are several times slower on a CPU without it.
_IN_FLOAT32 = ("edit", "klein", "ernie", "vace", "qwen-image", "qwen-image-edit", "z-image")


def environment(folder: Path) -> dict[str, str]:
    """Returns the settings that serve the tiny model in `folder`, which has the model's name."""
    settings = {"OMNI_SM_CPU": "true", "OMNI_SM_MODEL_DIR": str(folder)}
    if folder.name in _IN_FLOAT32:
        settings["SM_VLLM_DTYPE"] = "float32"
    if folder.name == "cosyvoice3":
        settings["SM_VLLM_TRUST_REMOTE_CODE"] = "true"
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

        builder = pkgutil.resolve_name(f"{__name__}.{BUILDERS[name]}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        builder(draft)
        draft.rename(folder)
    return folder
