"""Tracks a speech socket's stored voice. It is looked up again as text comes, as it may be replaced or deleted."""

import re

from omni_sm_serve.errors import NotFoundError, quoted
from omni_sm_serve.gateway.request.voice_fields import voice_slots
from omni_sm_serve.gateway.voices.engine_cache import Releases
from omni_sm_serve.gateway.voices.stored_voices import Voices
from omni_sm_serve.protocol.values import Blob, Fields

# A caller may send ahead of what the engine has spoken, so the voices of this many utterances stay cached.
_HELD_VOICES = 32
_REFUSED_CONFIGURATION = re.compile(r"session[. ]config|The model .* does not exist|WebSocket message too large")


class SocketVoice:
    def __init__(self, voices: Voices, at_end: Releases) -> None:
        self._voices = voices
        self._releases: Releases = []
        self._config: Fields = {}
        # The voice that the configuration names and, if it is a stored one, its name in the engine.
        self._name: str | None = None
        self._cached_name: str | None = None
        self._in_utterance = False
        at_end.append(lambda: self._release(keep=0))

    async def messages_for(self, fields: Fields) -> list[Fields]:
        """Returns the messages that the engine gets for one of the caller's, with a new configuration if needed."""
        kind, begun = fields.get("type"), self._in_utterance
        if kind == "session.config":  # the engine either has no utterance open, or refuses this
            self._config, self._name = fields, next((slot.value for slot in voice_slots(fields)), None)
            self._in_utterance = False
            await self._look_up()
            return [self._configuration()]
        if kind not in ("input.text", "input.done"):
            return [fields]
        self._in_utterance = kind == "input.text" and (begun or isinstance(fields.get("text", ""), str | Blob))
        before = self._cached_name
        if self._in_utterance and not begun:  # the last moment at which the engine takes another configuration
            await self._look_up()
        if self._name and before and not (self._cached_name and await self._voices.has(self._name)):
            raise NotFoundError(f"The voice {quoted(self._name)} has been deleted.", param="voice")
        return [fields] if self._cached_name == before else [self._configuration(), fields]

    def is_uncertain_after(self, engine_error: str) -> bool:
        """Returns whether this error of the engine's leaves it unknown which stored voice the socket uses.

        An engine that refuses a message keeps its earlier state, and does not say which message it refused.
        """
        if refused_configuration := _REFUSED_CONFIGURATION.search(engine_error):
            self._name = None  # otherwise a later upload of that voice would resend the refused configuration
        return bool(self._releases and (refused_configuration or engine_error.startswith("input.text ")))

    async def _look_up(self) -> None:
        self._cached_name = await self._voices.cached_name(self._name, self._releases) if self._name else None
        self._release(keep=_HELD_VOICES)

    def _configuration(self) -> Fields:
        if self._cached_name:
            next(voice_slots(self._config)).replace(self._cached_name)
        return self._config

    def _release(self, keep: int) -> None:
        while len(self._releases) > keep:
            self._releases.pop(0)()
