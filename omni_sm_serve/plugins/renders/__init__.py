"""Looks after diffusion stages. `plugins.stages` installs it, under the same setting."""


def patch() -> None:
    from omni_sm_serve.plugins.renders import api, engine, worker

    api.patch()
    engine.patch()
    worker.patch()
