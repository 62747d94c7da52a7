"""Defines where entries are sent: to a running server, or to a `serve` that is started for each model."""

import contextlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from omni_sm_serve.aws import Client
from omni_sm_serve.errors import OmniError, StartupError
from omni_sm_serve.progress import ProgressReporter
from omni_sm_serve.serve.child import LaunchedServer
from omni_sm_serve.settings import Settings
from omni_sm_serve.suite.engine_flags import variables
from omni_sm_serve.suite.entries import Entry
from omni_sm_serve.suite.results import SkipError


class RunningTarget:
    """Sends every entry to one container's URL, or to one endpoint."""

    def __init__(self, target: str, region: str | None, timeout: float) -> None:
        self._client = Client(target, region=region, timeout=timeout, api_key=_api_key(os.environ))

    def check(self, entry: Entry) -> None:
        """Accepts every entry, as nothing tells which model is being served."""

    def client_for(self, entry: Entry, report: ProgressReporter) -> Client:
        return self._client

    def close(self) -> None:
        """Does nothing, as the client keeps no connection that needs closing."""


class LaunchedTarget:
    """Starts one server at a time, so that each has the whole GPU.

    Consecutive entries with the same model and flags share it.
    """

    def __init__(self, folder: Path, timeout: float) -> None:
        self._folder = folder.resolve()
        self._timeout = timeout
        self._stack = contextlib.ExitStack()
        self._settings: dict[str, str] = {}
        self._server: LaunchedServer | None = None

    def check(self, entry: Entry) -> None:
        if not (model := self._folder / entry.model).is_dir():
            packed = entry.s3_model and (self._folder / entry.s3_model).is_file()
            raise SkipError(f"There is no folder {model}." + (f" Unpack {entry.s3_model} there." if packed else ""))

    def client_for(self, entry: Entry, report: ProgressReporter) -> Client:
        settings = variables(entry.extra_args, self._folder / entry.model)
        if not (self._server and self._server.process.poll() is None and settings == self._settings):
            self.close()
            self._server, self._settings = self._start(settings, report), settings
        return Client(self._server.url, timeout=self._timeout, api_key=_api_key({**os.environ, **settings}))

    def close(self) -> None:
        self._server = None
        self._stack.close()

    def _start(self, settings: Mapping[str, str], report: ProgressReporter) -> LaunchedServer:
        report("Starting serve")
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory(prefix="omni-sm-suite-"))
        server = self._stack.enter_context(LaunchedServer(settings, Path(scratch, "serve.log")))
        try:
            server.wait_until_ready(on_phase=report)
        except StartupError:  # its message points to the log, which is about to be removed
            cause = server.last_message() if server.process.poll() is not None else "It did not get ready in time."
            self.close()
            raise OmniError(f"The server did not start. {cause}") from None
        return server


Target = RunningTarget | LaunchedTarget


def _api_key(environ: Mapping[str, str]) -> str | None:
    """Returns the API key that `serve` would require in this environment."""
    keys = Settings.from_env({name: value for name, value in environ.items() if name.endswith("VLLM_API_KEY")}).api_keys
    return keys[0] if keys else None
