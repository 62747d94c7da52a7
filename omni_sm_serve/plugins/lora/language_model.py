"""Knows the denoiser that is a language model's decoder with a second set of layers for drawing, as BAGEL's is.

The engine calls that decoder `transformer`, a name that neither the checkpoint nor any trainer has.
"""

from typing import Any

OWNER = "language_model"
DECODER = f"{OWNER}.model"
# What adapters call the decoder, depending on the module that was wrapped for training.
PREFIXES = (f"bagel.{DECODER}", DECODER, "model")
_FOR_DRAWING = ("_moe_gen.", ".gen_exp.", ".gen_weight")


def is_denoiser(pipeline: Any) -> bool:
    if list(getattr(pipeline, "_dit_modules", None) or ()) != [DECODER]:
        return False
    return getattr(pipeline, "transformer", None) is pipeline.get_submodule(DECODER)


def as_denoiser(name: str) -> str:
    return name.replace(DECODER, "transformer", 1)


def runs_in_earlier_stage(pipeline: Any, config: Any, parameter: str) -> bool:
    """Returns whether the stage that reads the prompt has its own copy of the parameter, which no adapter reaches."""
    if not is_denoiser(pipeline) or not (getattr(config, "omni_kv_config", None) or {}).get("need_recv_cache"):
        return False
    return not any(mark in parameter for mark in _FOR_DRAWING)
