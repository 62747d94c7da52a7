"""Builds the parts that the tiny autoregressive models share."""

from importlib.resources import files
from typing import Any

import transformers
import yaml
from tokenizers import pre_tokenizers


def byte_tokenizer(words: list[str], **options: Any) -> Any:
    """Returns a tokenizer with one token for each byte, role and word.

    Qwen3-TTS splits its prompt by counting tokens.
    """
    vocabulary = {character: index for index, character in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], **options)
    tokenizer.add_tokens(["<|im_start|>", "<|im_end|>", *words], special_tokens=True)
    tokenizer.add_tokens(["assistant", "user", "system"])
    return tokenizer


def packaged_deploy_file(name: str) -> dict[str, Any]:
    config: dict[str, Any] = yaml.safe_load((files("vllm_omni") / f"deploy/{name}.yaml").read_bytes())
    config.pop("platforms", None)
    config.pop("model_runner", None)  # 0.30 asks for its second runner, which needs a GPU
    return config
