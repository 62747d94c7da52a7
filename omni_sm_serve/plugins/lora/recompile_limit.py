"""Raises torch.compile's recompile limit, for models that use the engine's LoRA layers."""

from omni_sm_serve.logs import log

_RECOMPILE_LIMIT = 64


def raise_recompile_limit() -> None:
    """Raises the limit, as the engine's LoRA layers recompile a block for each set of adapted layers.

    Past the limit, the block would stay uncompiled.
    """
    from torch._dynamo import config

    try:
        # Change the default, because from torch 2.12 a value that is set holds only in the thread that set it.
        limit = config._config["recompile_limit"]
        limit.default = max(limit.default, _RECOMPILE_LIMIT)
    except (AttributeError, KeyError):
        log.warning("The recompile limit of this version of torch cannot be raised.")
