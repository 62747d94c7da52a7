import signal
import sys

import typer

from omni_sm_serve.errors import StartupError


def serve() -> None:
    """Start the engine and serve it by SageMaker's contract. Configured by SM_VLLM_* and OMNI_SM_* variables."""
    # As PID 1, a signal without a handler is dropped, so there is one before the slow imports.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))

    from omni_sm_serve.logs import configure_logging, log
    from omni_sm_serve.serve import supervisor
    from omni_sm_serve.settings import Settings

    configure_logging()
    try:
        supervisor.serve(Settings.from_env())
    except StartupError as error:
        log.critical("%s", error)
        raise typer.Exit(1) from None
