"""Holds each model family's code that runs inside the engine, in a module of the same name as in `models`.

A module may define any of these functions, and the plugins call those that it has:

    prepare_request(request, pipeline)      in a diffusion worker, before each render
    speed_up(pipeline, adapters)            in a diffusion worker, once, if it uses CUDA graphs
    install_speedups()                      in every process of the engine, once, unless CUDA graphs are off
    check_prompt(prompt, sampling, config)  in the API's process, before an autoregressive stage gets a prompt.
                                            It returns the prompt to use, or raises ValueError for a 400
"""

import functools
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal


@functools.cache
def hook(
    family: str, name: Literal["prepare_request", "speed_up", "install_speedups", "check_prompt"]
) -> Callable[..., Any] | None:
    """Returns that function of the family's module, if there is one."""
    module = f"{__name__}.{family}"
    return getattr(import_module(module), name, None) if find_spec(module) else None
