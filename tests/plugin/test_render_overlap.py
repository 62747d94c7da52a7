"""FLUX.2-klein's overlap of one render with the next, in the engine's own worker. Fake streams record the order."""

import contextlib
import threading

import pytest
import torch

from omni_sm_serve.plugins.models import flux2
from omni_sm_serve.plugins.speedups import host_time


class FakeStream:
    def __init__(self, name, events):
        self.name, self._events = name, events

    def wait_stream(self, other):
        self._events.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self._events.append(f"host waits for {self.name}")


@pytest.fixture
def klein(models, monkeypatch):
    """A worker of its own. `klein.attach()` attaches the plugin, and `klein.events` is what then happens."""
    from tests.support.worker import Worker

    klein, events = Worker(models / "klein"), []
    streams = [FakeStream("main", events)]

    @contextlib.contextmanager
    def on_stream(stream):
        streams.append(stream)
        try:
            yield
        finally:
            streams.pop()

    def record(method, word):
        original = getattr(klein.pipeline, method)

        def recording(*arguments, **options):
            events.append(f"{word} on {streams[-1].name}")
            return original(*arguments, **options)

        setattr(klein.pipeline, method, recording)

    def attach():
        monkeypatch.setattr(torch.cuda, "Stream", lambda: FakeStream("side", events))
        monkeypatch.setattr(torch.cuda, "stream", on_stream)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda: streams[-1])
        monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: events.append(f"kept for {stream.name}"))
        record("encode_prompt", "encode")
        record("_unpack_latents_with_ids", "unpack")
        flux2.speed_up(klein.pipeline, klein.manager)

    klein.attach, klein.events = attach, events
    return klein


def test_prompt_is_encoded_on_a_side_stream_and_the_image_is_the_same(klein):
    expected = klein.render()
    klein.attach()
    assert klein.render().equal(expected)
    assert klein.events[:4] == ["encode on side", "main waits for side", "kept for main", "kept for main"]
    assert klein.events[-2:] == ["host waits for main", "unpack on main"]


def test_prompt_stays_on_the_main_stream_if_that_writes_its_inputs(klein):
    klein.attach()
    klein.pipeline.encode_prompt(prompt=None, prompt_embeds=torch.ones(1, 4, 8))
    klein.manager.reach_text_encoder = True
    klein.pipeline.encode_prompt(prompt="a fox")
    assert klein.events == ["encode on main"] * 2


def test_main_stream_waits_for_an_encoding_that_failed(klein):
    klein.attach()
    with pytest.raises(TypeError):
        klein.pipeline.encode_prompt(no_such_option=1)
    assert klein.events == ["encode on side", "main waits for side"]


def reply_may_be_written(seconds):
    writer = threading.Thread(target=host_time.let_the_next_render_start, daemon=True)
    writer.start()
    writer.join(seconds)
    return not writer.is_alive()


def test_reply_waits_until_the_next_render_has_sent_its_first_step(klein, monkeypatch):
    monkeypatch.setattr(host_time, "_LONGEST_WAIT_SECONDS", 600)
    klein.attach()
    seen = []
    klein.pipeline.transformer.register_forward_pre_hook(
        lambda *_: seen.append(reply_may_be_written(30 if seen else 0.2))
    )
    assert reply_may_be_written(30)
    klein.render()
    assert (seen[0], set(seen[1:])) == (False, {True})


def test_reply_does_not_wait_for_a_render_that_failed_before_its_first_step(klein, monkeypatch):
    monkeypatch.setattr(host_time, "_LONGEST_WAIT_SECONDS", 600)
    klein.attach()
    with pytest.raises(TypeError):
        klein.pipeline.forward()
    assert reply_may_be_written(30)


def test_reply_stops_waiting_for_a_render_that_is_slow_to_start(klein):
    klein.attach()
    seen = []
    klein.pipeline.transformer.register_forward_pre_hook(lambda *_: seen.append(reply_may_be_written(30)))
    klein.render()
    assert seen[0]
