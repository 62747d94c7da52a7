"""Tiny models with real architectures and random weights: `python -m omni_sm_serve.tiny DIR [NAME ...]`.

They exercise the whole engine on a CPU, and what they make is noise.
"""

import shutil
from pathlib import Path

NAMES = ("image", "klein", "edit", "video", "image-to-video", "speech", "audio")


def environment(folder: Path) -> dict[str, str]:
    """The settings that serve the tiny model in `folder`, which has the model's name."""
    special = {
        "edit": {"SM_VLLM_DTYPE": "float32"},
        "klein": {"SM_VLLM_DTYPE": "float32"},
        "speech": {"SM_VLLM_DEPLOY_CONFIG": str(folder / "deploy.yaml")},
    }
    lora = {"SM_VLLM_ENABLE_LORA": "true"} if (folder / "adapters").is_dir() else {}
    return {"OMNI_SM_CPU": "true", "OMNI_SM_MODEL_DIR": str(folder), **lora, **special.get(folder.name, {})}


def build(name: str, root: Path) -> Path:
    """Builds `root/name`, unless it is there. An interrupted build leaves no half of a model under that name."""
    folder, draft = root / name, root / f".{name}.partial"
    if not folder.exists():
        from omni_sm_serve.tiny import diffusion

        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        diffusion.build(name, draft)
        draft.rename(folder)
    return folder
