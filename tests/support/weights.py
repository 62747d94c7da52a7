"""Altered copies of real adapters. Needs the engine's environment."""

import shutil

from safetensors.numpy import load_file, save_file


def altered_adapter(source, folder, change):
    file = shutil.copytree(source, folder) / "adapter_model.safetensors"
    save_file(change(load_file(file)), file)
    return folder


def zeroed(weights):
    return {key: value * 0 for key, value in weights.items()}
