"""Adds cancellation, progress and stall detection to diffusion stages.

`plugins.autoregressive` installs it, under the same setting.
"""


def patch() -> None:
    from omni_sm_serve.plugins.diffusion import api, engine, worker

    api.patch()
    engine.patch()
    worker.patch()
