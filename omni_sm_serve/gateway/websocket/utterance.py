"""Speaks the sentences of one utterance on the speech socket, in the messages of the engine's own protocol."""

import base64
import contextlib
import dataclasses
import re
import tempfile
import time

import msgspec
from starlette.types import Scope

from omni_sm_serve.concurrency import offload, on_disk
from omni_sm_serve.errors import EngineError, RequestError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.speech import splitting
from omni_sm_serve.gateway.speech.pcm import Joiner
from omni_sm_serve.gateway.speech.pieces import TIMESTAMPS_HEADER
from omni_sm_serve.gateway.speech.synthesis import Synthesis
from omni_sm_serve.gateway.websocket.caller import CallerSocket
from omni_sm_serve.gateway.websocket.speech_config import SpeechConfig
from omni_sm_serve.protocol import limits
from omni_sm_serve.protocol.cloudwatch import FIRST_AUDIO
from omni_sm_serve.protocol.values import Fields

_SPOKEN_SIGN = re.compile(r"[#$%&@+=£€¥°]")


class Utterance:
    """Speaks what a caller sends up to one input.done. A "sentence" is whatever is handed to `speak` at once."""

    def __init__(self, core: Core, scope: Scope, caller: CallerSocket, index: int) -> None:
        self._core, self._scope, self._caller = core, scope, caller
        self.index = index
        self._joiner = Joiner()
        self._sentences = 0
        self._sentence_began = 0.0
        # The bytes of audio so far, between a sentence's audio.start and its audio.done.
        self._sent: int | None = None

    async def speak(self, text: str, config: SpeechConfig) -> None:
        # An emoji or a closing mark after the last sentence has nothing to say.
        if not (splitting.has_words(text) or _SPOKEN_SIGN.search(text) if self._sentences else text.strip()):
            return
        # The engine reports the times of only about 70 words.
        is_split = config.has_timestamps and config.granularity != "none"
        for sentence in splitting.pieces_of(text, config.language) if is_split else [text]:
            await self._speak(sentence.strip(), config)

    async def finish(self) -> None:
        done = {"type": "session.done", "utterance_index": self.index, "total_sentences": self._sentences}
        await self._caller.send_json(done)

    async def end_sentence(self, **more: bool) -> None:
        """Sends audio.done, if a sentence has begun. `more` adds its flags that are set."""
        if self._sent is not None:
            flags = {name: True for name, is_set in more.items() if is_set}
            await self._send("audio.done", {"total_bytes": self._sent, "error": False} | flags)
            self._sent, self._sentences = None, self._sentences + 1

    async def _speak(self, text: str, config: SpeechConfig) -> None:
        self._sentence_began = time.monotonic()
        start = {"sentence_text": text, "format": config.request.fields.get("response_format", "wav")}
        start |= {"word_timestamps": True} if config.has_timestamps else {}
        try:
            request = dataclasses.replace(config.request.for_hooks, fields={"input": text})
            await self._core.hooks.run_before(request)
            text = start["sentence_text"] = str(request.fields.get("input", ""))
            plan = await offload(len(text), config.plan_for, text)
            synthesis = Synthesis(self._core, self._scope, plan, self._joiner, waits_for_room=True)
            if plan.delivery == "whole":
                await self._send_whole(synthesis, start, has_timestamps=config.has_timestamps)
            else:
                async with contextlib.aclosing(synthesis.stream()) as chunks:
                    async for data in chunks:
                        await self._begin_sentence(start, synthesis)
                        await self._send_audio(data)
        except RequestError as error:
            await self._begin_sentence(start, None)
            await self._report(error)
        else:
            await self.end_sentence(truncated=synthesis.pieces.is_truncated)

    async def _send_whole(self, synthesis: Synthesis, start: Fields, *, has_timestamps: bool) -> None:
        with tempfile.SpooledTemporaryFile(limits.SAGEMAKER_BYTES) as file:
            await synthesis.write_to(file)
            await self._begin_sentence(start, synthesis)
            file.seek(0)
            if has_timestamps:
                await self._send_with_timestamps(synthesis, await on_disk(file.read))
            while data := await on_disk(file.read, limits.SOCKET_MESSAGE_BYTES):
                await self._send_audio(data)

    async def _send_with_timestamps(self, synthesis: Synthesis, pcm: bytes) -> None:
        sound, self._sent = synthesis.sound, len(pcm)
        span = {"chunk_start_ms": 0, "chunk_end_ms": round(500 * len(pcm) / sound.channels / sound.rate)}
        times = msgspec.json.decode(synthesis.pieces.headers.get(TIMESTAMPS_HEADER, b"null"))
        for number, (audio, timestamps) in enumerate([(pcm, None), (b"", times)]):
            own = {"chunk_id": number, "audio_b64": base64.b64encode(audio).decode(), "timestamps": timestamps}
            await self._send("audio.chunk", own | span | {"sample_rate": sound.rate, "channels": sound.channels})

    async def _begin_sentence(self, start: Fields, synthesis: Synthesis | None) -> None:
        if self._sent is None:
            if synthesis and not self._sentences:
                self._core.cloudwatch.add_time(FIRST_AUDIO, time.monotonic() - self._sentence_began)
            sound = {"sample_rate": synthesis.sound.rate, "channels": synthesis.sound.channels} if synthesis else {}
            await self._send("audio.start", start | sound)
            self._sent = 0

    async def _send_audio(self, data: bytes) -> None:
        await self._caller.send({"type": "websocket.send", "bytes": data})
        self._sent = (self._sent or 0) + len(data)

    async def _report(self, error: RequestError) -> None:
        # The engine's messages quote the request, so the log gets only their status.
        self._caller.error = f"A sentence failed with {error.status}." if isinstance(error, EngineError) else str(error)
        prefix = f"Generation failed for utterance {self.index}, sentence {self._sentences}: "
        partial = {"partial_audio": True, "action": "discard"} if self._sent else {}
        await self._caller.send_error(error, prefix, **partial)
        await self.end_sentence(error=True)

    async def _send(self, kind: str, fields: Fields) -> None:
        place = {"utterance_index": self.index, "sentence_index": self._sentences}
        await self._caller.send_json({"type": kind, **place, **fields})
