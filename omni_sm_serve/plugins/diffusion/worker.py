"""Patches a diffusion worker so that a render reports each step, and stops at the next once its callers have left."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
from vllm_omni.diffusion.data import DiffusionOutput
from vllm_omni.diffusion.distributed.parallel_state import get_world_group
from vllm_omni.errors import OmniClientError

from omni_sm_serve import models
from omni_sm_serve.logs import log
from omni_sm_serve.plugin_api import ABILITIES_METHOD
from omni_sm_serve.plugins.diffusion import components, status_files
from omni_sm_serve.plugins.models import hook

# Waiting for a step leaves the GPU idle until the next is launched, about a millisecond.
_SHORT_STEP_SECONDS = 0.2


class _RenderCancelledError(Exception):
    pass


def watch_renders(initialise: Callable[..., None], worker: Any, *arguments: Any, **options: Any) -> None:
    initialise(worker, *arguments, **options)
    if (pipeline := worker.model_runner.pipeline) is None:
        _log_untracked("the pipeline is a custom one")
    else:
        can_stop = _Render(pipeline, worker).can_stop
        family, _ = models.of_pipeline(type(pipeline).__name__)
        found = family.read_pipeline(pipeline) | {"stops_renders": can_stop}
        setattr(worker, ABILITIES_METHOD, lambda: {"abilities": found})


@functools.cache
def _log_untracked(reason: str) -> None:
    log.info("Renders are not stopped, report no progress and are not watched for a hang, because %s.", reason)


def _stop_obstacle(parallel: Any) -> str | None:
    for kind in ("cfg", "pipeline", "data"):
        if getattr(parallel, f"{kind}_parallel_size") > 1:
            return f"under {kind} parallelism the workers do not all take the same steps"
    return None


class _Render:
    """Wraps a pipeline's `forward`, and hooks its denoisers to run before each step."""

    def __init__(self, pipeline: Any, worker: Any) -> None:
        self._pipeline = pipeline
        self._forward = pipeline.forward
        family, _ = models.of_pipeline(type(pipeline).__name__)
        self._prepare_request = hook(family.name, "prepare_request")
        self._request_ids: list[str] = []
        self._on_gpu = worker.device.type == "cuda"
        self._launched: Any = None
        self._step_seconds = self._paced_at = 0.0
        parallel, denoisers = worker.od_config.parallel_config, components.denoisers(pipeline).values()
        self._has_peers = parallel.world_size > 1
        self._bar: Any = None
        self._has_stepped = False
        if obstacle := _stop_obstacle(parallel):
            log.info("A render runs to its end after its callers have left, because %s.", obstacle)
        self.can_stop = bool(denoisers) and obstacle is None
        if hasattr(pipeline, "progress_bar"):
            pipeline.progress_bar = functools.partial(self._capture_bar, pipeline.progress_bar)
        for denoiser in denoisers:
            denoiser.register_forward_pre_hook(torch.compiler.disable(self._before_step))
        pipeline.forward = functools.wraps(self._forward)(functools.partial(self._run))

    def _run(self, batch: Any, *arguments: Any, **options: Any) -> Any:
        self._request_ids = [request.request_id for request in batch.requests]
        named = {"fields": {"requests": self._request_ids}}
        try:
            if self._prepare_request:
                options |= self._prepare_request(batch.requests[0], self._pipeline) or {}
            outputs = self._forward(batch, *arguments, **options)
        except _RenderCancelledError:
            log.info("A render was stopped at %s%%: its callers have left.", self._percent(), extra=named)
            return [DiffusionOutput(aborted=True) for _ in batch.requests]
        except ValueError as error:  # the engine blames the request for these too, but not from a worker
            if len(batch.requests) > 1:
                raise
            log.warning("The pipeline refused a request.", exc_info=True, extra=named)
            client_error = error if isinstance(error, OmniClientError) else OmniClientError(str(error))
            return [DiffusionOutput.from_exception(client_error)]
        finally:
            self._request_ids, self._bar, self._launched = [], None, None
        if not self._has_stepped:
            _log_untracked("the pipeline's denoiser is not known")
        return outputs

    def _capture_bar(self, make: Any, *arguments: Any, **options: Any) -> Any:
        self._bar = make(*arguments, **options)
        return self._bar

    def _before_step(self, *_: object) -> None:
        if not self._request_ids or (self._on_gpu and torch.cuda.is_current_stream_capturing()):
            return
        self._has_stepped = True
        if self._on_gpu:
            self._keep_pace()
        percent = self._percent()
        for request_id in self._request_ids:
            status_files.advance(request_id, percent)
        if self.can_stop and self._all_workers_agree(
            all(status and status.cancelled for status in map(status_files.read, self._request_ids))
        ):
            raise _RenderCancelledError

    def _keep_pace(self) -> None:
        """Waits for the GPU, as the host could otherwise launch all steps long before they have run.

        With short steps the host stays one step ahead.
        """
        earlier, self._launched = self._launched, torch.cuda.Event()
        self._launched.record()
        if earlier is not None:
            (self._launched if self._step_seconds > _SHORT_STEP_SECONDS else earlier).synchronize()
        now = time.monotonic()
        self._step_seconds, self._paced_at = (now - self._paced_at if earlier else 0), now

    def _all_workers_agree(self, cancelled: bool) -> bool:
        if not self._has_peers:
            return cancelled
        vote = torch.tensor([int(cancelled)], device="cpu")
        torch.distributed.all_reduce(vote, torch.distributed.ReduceOp.MIN, group=get_world_group().cpu_group)
        return bool(vote.item())

    def _percent(self) -> int:
        scheduler = getattr(self._pipeline, "scheduler", None)
        done, timesteps = getattr(scheduler, "step_index", None), getattr(scheduler, "timesteps", None)
        total = 0 if timesteps is None else len(timesteps)
        if not isinstance(done, int):  # LTX-2 counts for itself
            done, total = getattr(self._bar, "n", 0), getattr(self._bar, "total", 0)
        return max(0, min(99, int(100 * done / total))) if total else 0
