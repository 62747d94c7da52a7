"""The edges of stopping and of failed batches. tests/real/test_renders.py has the whole way."""

import queue
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from tqdm import tqdm


@pytest.fixture
def status_files(monkeypatch, tmp_path):
    from omni_sm_serve.plugins.diffusion import status_files

    monkeypatch.setenv("_OMNI_SM_RENDERS", str(tmp_path))
    return status_files


class Pipeline(torch.nn.Module):
    def __init__(self, each_step):
        super().__init__()
        self.transformer, self.each_step, self.steps = torch.nn.Identity(), each_step, 0
        self.progress_bar = tqdm

    def forward(self, batch):
        for _ in self.progress_bar(range(10), mininterval=0):
            self.transformer(None)
            self.steps += 1
            self.each_step(self.steps)
        return "done"


def rendered(pipeline, *request_ids, cfg=1):
    from omni_sm_serve.plugins.diffusion.worker import _Render

    parallel = SimpleNamespace(world_size=1, cfg_parallel_size=cfg, pipeline_parallel_size=1, data_parallel_size=1)
    _Render(pipeline, SimpleNamespace(device=torch.device("cpu"), od_config=SimpleNamespace(parallel_config=parallel)))
    return pipeline.forward(SimpleNamespace(requests=[SimpleNamespace(request_id=name) for name in request_ids]))


@pytest.mark.parametrize(
    ("leaving", "cfg", "steps"), [({2: "a", 5: "b"}, 1, 5), ({2: "a"}, 1, 10), ({2: "a", 5: "b"}, 2, 10)]
)
def test_batch_stops_at_the_step_at_which_its_last_caller_leaves(status_files, leaving, cfg, steps):
    status_files.create("ab", watched=False)
    pipeline = Pipeline(lambda step: step in leaving and status_files.mark_cancelled(leaving[step]))
    result = rendered(pipeline, *"ab", cfg=cfg)
    assert pipeline.steps == steps
    assert result == "done" if steps == 10 else [output.aborted for output in result] == [True, True]


def test_pipeline_without_a_scheduler_reports_by_its_progress_bar(status_files):
    status_files.create("a", watched=False)
    seen = []
    rendered(Pipeline(lambda step: seen.append(status_files.read("a").percent)), "a")
    assert seen == list(range(0, 100, 10))


def test_card_of_a_stage_that_has_died_is_no_hang(status_files):
    script = "from omni_sm_serve.plugins.diffusion import status_files; status_files.create('a', watched=True)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert (status_files.read("a").watched, status_files.longest_stall()) == (True, 0)


def test_only_a_pipeline_that_reports_its_steps_can_stand_still(status_files, monkeypatch):
    monkeypatch.setattr(status_files.time, "monotonic", lambda: now)
    now = 0
    status_files.create("ab", watched=False)
    now = 50
    assert status_files.longest_stall() == 0
    status_files.create("ab", watched=True)
    now = 80
    status_files.advance("a", 1)  # b waits its turn in the same batch
    now = 90
    assert status_files.longest_stall() == 10


def test_failed_batch_runs_again_one_by_one_with_fresh_seeds(status_files):
    from omni_sm_serve.plugins.diffusion.engine import _Execution

    settings = [SimpleNamespace(generator=None, num_outputs_per_prompt=1) for _ in "ab"]

    cancelled = []

    def out_of_memory(scheduled):
        cancelled.extend(status_files.read(name).cancelled for name in "ab")
        settings[0].generator = "used"
        raise torch.OutOfMemoryError

    (left := queue.Queue()).put("b")
    engine = SimpleNamespace(
        execute_fn=out_of_memory,
        executor=SimpleNamespace(execute_request=lambda scheduled: [own.generator for own in settings]),
        od_config=SimpleNamespace(model_class_name="FluxPipeline"),
        abort_queue=left,
        supports_request_batch=True,
        step_execution=False,
        dp_concurrent=False,
    )
    new = [SimpleNamespace(req=SimpleNamespace(sampling_params=own)) for own in settings]
    assert _Execution(engine)(SimpleNamespace(scheduled_request_ids=["a", "b"], scheduled_new_reqs=new)) == [None, None]
    assert (cancelled, list(status_files.statuses())) == ([False, True], [])
