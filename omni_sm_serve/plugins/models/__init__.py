"""Holds each model family's code that runs inside the engine, in a module of the same name as in `models`.

A module may define any of these, and the plugins use those that it has:

    FEATURES                                its own patches and guards, declared as in `plugins/patching.py`
    read_inputs(request)                    in a diffusion stage, before the pipeline's own pre-processing
    prepare_request(request, pipeline)      in a diffusion worker, before each render. It may return more arguments
                                            for the pipeline's `forward`
    speed_up(pipeline, adapters)            in a diffusion worker, once, if it uses CUDA graphs
    check_prompt(prompt, sampling, config)  in the API's process, before an autoregressive stage gets a prompt.
                                            It returns the prompt to use, or raises ValueError for a 400

The module itself must not import the engine, so that it loads on any engine. Its wrappers' modules may.
"""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

from omni_sm_serve.plugins.feature import Feature

Hook = Literal["read_inputs", "prepare_request", "speed_up", "check_prompt"]


def hook(family: str, name: Hook) -> Callable[..., Any] | None:
    """Returns that function of the family's module, if there is one."""
    return getattr(_module_of(family), name, None)


def features_of(family: str) -> tuple[Feature, ...]:
    return getattr(_module_of(family), "FEATURES", ())


@functools.cache
def _module_of(family: str) -> ModuleType | None:
    name = f"{__name__}.{family}"
    return import_module(name) if find_spec(name) else None
