"""Tiny models with real architectures and random weights: `python -m omni_sm_serve.local.tiny DIR [NAME ...]`.

They exercise the whole engine on a CPU, and what they make is noise.
"""

import argparse
import shutil
from pathlib import Path

NAMES = ("image", "edit", "video", "image-to-video", "speech", "audio")


def environment(folder: Path) -> dict[str, str]:
    """The settings that serve the tiny model in `folder`, which has the model's name."""
    special = {
        "edit": {"SM_VLLM_DTYPE": "float32"},
        "speech": {"SM_VLLM_DEPLOY_CONFIG": str(folder / "deploy.yaml")},
    }
    lora = {"SM_VLLM_ENABLE_LORA": "true"} if (folder / "adapters").is_dir() else {}
    return {"OMNI_SM_CPU": "true", "OMNI_SM_MODEL_DIR": str(folder), **lora, **special.get(folder.name, {})}


def build(name: str, root: Path) -> Path:
    """Builds `root/name`, unless it is there. An interrupted build leaves no half of a model under that name."""
    folder, draft = root / name, root / f".{name}.partial"
    if not folder.exists():
        from omni_sm_serve.local import tiny_builders

        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        tiny_builders.build(name, draft)
        draft.rename(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m omni_sm_serve.local.tiny", description=__doc__)
    parser.add_argument("dir", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"{', '.join(NAMES)} (default: all)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"no tiny model {', '.join(sorted(unknown))}; choose from {', '.join(NAMES)}")
    for name in arguments.names or NAMES:
        print(build(name, arguments.dir))


if __name__ == "__main__":
    main()
