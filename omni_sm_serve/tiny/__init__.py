"""Builds tiny models with real architectures and random weights: `python -m omni_sm_serve.tiny DIR [NAME ...]`.

They exercise the whole engine on a CPU, and their output is noise.
"""

import pkgutil
import shutil
from pathlib import Path
from typing import Literal, NamedTuple


class Recipe(NamedTuple):
    # The function that writes the model, as MODULE:NAME in this package.
    builder: str
    kind: Literal["image", "edit", "video", "audio", "speech", "chat"]
    # The stage that draws, if the model is not that stage alone.
    diffusion_stage: int = 0


RECIPES = {
    "image": Recipe("diffusion:image", "image"),
    "klein": Recipe("diffusion:klein", "image"),
    "edit": Recipe("diffusion:edit", "edit"),
    "video": Recipe("diffusion:video", "video"),
    "image-to-video": Recipe("diffusion:image_to_video", "video"),
    "speech": Recipe("diffusion:speech", "speech"),
    "audio": Recipe("diffusion:audio", "audio"),
    "tts": Recipe("tts:custom_voice", "speech"),
    "tts-base": Recipe("tts:base", "speech"),
    "omni": Recipe("chat:omni", "chat"),
    "text": Recipe("chat:text", "chat"),
    "video-pair": Recipe("diffusion:video_pair", "video"),
    "ernie": Recipe("ernie:ernie", "image"),
    "vace": Recipe("vace:vace", "video"),
    "qwen-image": Recipe("qwen_image:generate", "image"),
    "qwen-image-edit": Recipe("qwen_image:edit", "edit"),
    "z-image": Recipe("z_image:z_image", "image"),
    "bagel": Recipe("bagel:bagel", "image", diffusion_stage=1),
    "cosyvoice3": Recipe("cosyvoice3:cosyvoice3", "speech"),
}
NAMES = tuple(RECIPES)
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

        builder = pkgutil.resolve_name(f"{__name__}.{RECIPES[name].builder}")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        transformers.logging.disable_progress_bar()
        torch.manual_seed(0)
        builder(draft)
        draft.rename(folder)
    return folder
