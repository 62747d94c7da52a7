"""Raises torch.compile's recompile limit, for models that use the engine's LoRA layers."""

from omni_sm_serve.logs import log

_RECOMPILE_LIMIT = 64


def raise_recompile_limit() -> None:
    """The engine's LoRA layers compile a block again for each set of layers. Past the limit, it stays uncompiled."""
    from torch._dynamo import config

    try:
        # The default, because from torch 2.12 a value that is set holds only in the thread that set it.
        limit = config._config["recompile_limit"]
        limit.default = max(limit.default, _RECOMPILE_LIMIT)
    except (AttributeError, KeyError):
        log.warning("The recompile limit of this version of torch cannot be raised.")
