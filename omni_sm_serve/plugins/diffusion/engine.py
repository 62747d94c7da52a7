"""Patches a diffusion stage's scheduler to tell its workers of cancelled requests, and to retry a failed batch."""

import functools
from collections.abc import Callable
from typing import Any

from vllm_omni.errors import OmniClientError

from omni_sm_serve import models
from omni_sm_serve.logs import log
from omni_sm_serve.plugins.diffusion import status_files
from omni_sm_serve.plugins.models import hook
from omni_sm_serve.protocol.values import each


def wrap_execution(initialise: Callable[..., None], engine: Any, *arguments: Any, **options: Any) -> None:
    initialise(engine, *arguments, **options)
    engine.execute_fn = _Execution(engine)
    if engine.pre_process_func:
        family, _ = models.of_pipeline(engine.od_config.model_class_name)
        engine.pre_process_func = _as_client_errors(engine.pre_process_func, hook(family.name, "read_inputs"))


def abort_and_mark(abort: Callable[..., None], engine: Any, request_id: Any) -> None:
    request_ids = [request_id] if isinstance(request_id, str) else list(request_id)
    abort(engine, request_ids)
    for cancelled_id in request_ids:
        status_files.mark_cancelled(cancelled_id)


def _as_client_errors(prepare: Callable[[Any], Any], read_inputs: Callable[[Any], None] | None) -> Callable[[Any], Any]:
    """Wraps the pre-processing so that its ValueErrors count as the request's fault, and not the engine's."""

    @functools.wraps(prepare)
    def wrapped(request: Any) -> Any:
        try:
            if read_inputs:
                read_inputs(request)
            return prepare(request)
        except OmniClientError:
            raise
        except ValueError as error:
            raise OmniClientError(" ".join(map(str, error.args))) from error

    return wrapped


class _Execution:
    """Wraps the stage's `execute_fn`, and keeps a status file for each request while it runs."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._execute = engine.execute_fn
        self._reports_steps = engine.step_execution  # there, each call is one step

    def __call__(self, scheduled: Any) -> Any:
        request_ids = scheduled.scheduled_request_ids
        status_files.create(request_ids, watched=self._reports_steps)
        for queued in self._engine.abort_queue.queue.copy():  # cancelled before their status files existed
            for cancelled_id in each(queued):
                status_files.mark_cancelled(cancelled_id)
        try:
            return self._execute_with_fallback(scheduled)
        finally:
            self._reports_steps = self._reports_steps or any(status.watched for status in status_files.statuses())
            status_files.remove(request_ids)

    def _execute_with_fallback(self, scheduled: Any) -> Any:
        """Runs the batch, and if that fails, its requests one by one.

        A request that is valid alone must not fail because of a bad one in its batch, or because the batch needs too
        much memory.
        """
        engine, settings = self._engine, [new.req.sampling_params for new in scheduled.scheduled_new_reqs]
        if len(settings) < 2 or not engine.supports_request_batch or engine.dp_concurrent:
            return self._execute(scheduled)
        _, traits = models.of_pipeline(engine.od_config.model_class_name)
        if settings[0].num_outputs_per_prompt > 1 and not traits.batches_several_outputs:
            return engine.executor.execute_request(scheduled)
        generators = [own.generator for own in settings]
        try:
            return self._execute(scheduled)
        except Exception as error:
            log.warning("A batch of %s failed (%.300s). Its requests run one by one.", len(settings), str(error))
        for own, generator in zip(settings, generators, strict=True):
            own.generator = generator  # the worker has seeded one, and drawn from it
        return engine.executor.execute_request(scheduled)
