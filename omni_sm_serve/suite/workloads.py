"""Defines the benchmark types: what each sends, and which metrics it has."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from omni_sm_serve.protocol import routes
from omni_sm_serve.suite import metrics

_SUBJECTS = ("ferry", "heron", "tram", "fox", "kite", "cyclist", "tractor", "glider", "pony", "canoe", "drummer")
_PLACES = ("harbour", "orchard", "market", "lighthouse", "old bridge", "quarry", "windmill", "station", "river bank")
_TIMES = ("at dawn", "in the rain", "at noon", "in thick fog", "after dark", "in falling snow", "at sunset")


def scene(index: int) -> str:
    """Returns a prompt's subject.

    The lists' lengths are coprime, so 693 prompts differ, and none is answered from a cache.
    """
    subject, place, time = (words[index % len(words)] for words in (_SUBJECTS, _PLACES, _TIMES))
    return f"a {subject} passing the {place} {time}"


@dataclass(frozen=True)
class Workload:
    """Defines one benchmark type.

    `fields` lists the request fields that benchmark_config may set. Others are refused, so that a misspelled threshold
    is never sent.
    """

    route: str
    prompt: Callable[[str], dict[str, Any]]
    fields: tuple[str, ...]
    own_metrics: tuple[metrics.Metric, ...]
    streams: bool = False

    @property
    def metrics(self) -> tuple[metrics.Metric, ...]:
        return (metrics.REQUESTS, *self.own_metrics, metrics.LATENCY)


def _speech(scene: str) -> dict[str, Any]:
    return {"input": f"From the window we watched {scene}, and then we went back to work."}


def _picture(scene: str) -> dict[str, Any]:
    return {"prompt": scene}


def _sound(scene: str) -> dict[str, Any]:
    return {"input": f"the sound of {scene}"}


def _chat(scene: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": f"Write a short story about {scene}."}]
    return {"messages": messages, "stream": True, "stream_options": {"include_usage": True}}


_ANY = ("model", "seed")
_SPEECH = (*_ANY, "input", "voice", "language", "instructions", "task_type", "response_format", "max_new_tokens")
_DIFFUSION = (*_ANY, "negative_prompt", "num_inference_steps", "guidance_scale")
_PICTURE = (*_DIFFUSION, "prompt", "size", "lora")

WORKLOADS = {
    "tts": Workload(routes.SPEECH.path, _speech, _SPEECH, (metrics.AUDIO,)),
    "tts-base": Workload(
        routes.SPEECH.path, _speech, (*_SPEECH, "ref_audio", "ref_audio_s3", "ref_text"), (metrics.AUDIO,)
    ),
    "image": Workload(routes.IMAGES.path, _picture, (*_PICTURE, "n"), (metrics.IMAGES,)),
    "audio-generate": Workload(
        routes.AUDIO.path, _sound, (*_DIFFUSION, "input", "audio_length", "response_format"), (metrics.AUDIO,)
    ),
    "video": Workload(
        routes.VIDEO_JOBS.path, _picture, (*_PICTURE, "num_frames", "fps", "image_s3"), (metrics.VIDEOS,)
    ),
    "chat": Workload(
        routes.CHAT.path,
        _chat,
        (*_ANY, "messages", "modalities", "max_tokens", "ignore_eos", "temperature", "lora"),
        (metrics.TOKENS, metrics.FIRST_TOKEN),
        streams=True,
    ),
}
