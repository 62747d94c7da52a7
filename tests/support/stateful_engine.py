"""A fake engine that keeps voices and video jobs, as the real one does."""

import json
import secrets

from starlette.responses import JSONResponse, Response

from omni_sm_serve.engine_info import Abilities, EngineProfile
from tests.support.fake_engine import FakeEngine

VOICES, SPEECH, JOBS = "/v1/audio/voices", "/v1/audio/speech", "/v1/videos"


def refusal(status, message):
    return JSONResponse({"error": {"message": message}}, status)


class SpeechEngine(FakeEngine):
    """Its speech is the sample of the voice."""

    def __init__(self):
        super().__init__()
        self.profile = EngineProfile("0.28.0", "autoregressive", SPEECH, abilities=Abilities(("audio",)))
        self.voices = {"ryan": b"Ryan"}
        self.uploaded = set()

    async def _render(self, request, seen):
        fields = seen.fields
        if seen.path == SPEECH:
            name = fields.get("voice", "ryan").lower()
            if name not in self.voices:
                return refusal(400, self._invalid(name))
            return Response(self.voices[name], media_type="audio/wav")
        if seen.method == "GET":
            uploaded = [{"name": name} for name in self.voices if name in self.uploaded]
            return JSONResponse({"voices": list(self.voices), "uploaded_voices": uploaded})
        if seen.method == "DELETE":
            self.voices.pop(seen.path.rpartition("/")[2].lower(), None)
            return JSONResponse({"success": True})
        if fields.get("speaker_embedding") == "[]":
            return refusal(400, "'speaker_embedding' must be a non-empty list of numbers")
        embedding = fields.get("speaker_embedding")
        self.uploaded.add(fields["name"].lower())
        self.voices[fields["name"].lower()] = embedding.encode() if embedding else fields["audio_sample"].data
        return JSONResponse({"voice": {"embedding_dim": embedding and len(json.loads(embedding))}})

    def _invalid(self, name):
        return f"Invalid voice {name!r}. Supported: {', '.join(self.voices)}"


class VideoEngine(FakeEngine):
    """A job is at 40% while `holding` is true. Its video is its prompt."""

    def __init__(self):
        super().__init__()
        self.profile = EngineProfile("0.28.0", "diffusion", f"{JOBS}/sync", abilities=Abilities(("video",)))
        self.holding = False
        self.jobs = {}
        self.begun = []

    async def _render(self, request, seen):
        if seen.method == "POST":
            if (prompt := seen.fields["prompt"]) == "refused":
                return refusal(400, "size: not a size.")
            self.begun.append(prompt)
            if seen.path.endswith("/sync"):
                return Response(prompt.encode(), media_type="video/mp4")
            self.jobs[job := f"video_gen_{secrets.token_hex(16)}"] = prompt
            return JSONResponse({"id": job, "status": "queued"})
        job = seen.path.split("/")[3]
        if seen.method == "DELETE":
            del self.jobs[job]
            return JSONResponse({"deleted": True})
        if seen.path.endswith("/content"):
            return Response(self.jobs[job].encode(), media_type="video/mp4")
        if self.jobs[job] == "breaks":
            return JSONResponse({"id": job, "status": "failed", "error": {"code": 500, "message": "No memory."}}, 500)
        state = {"status": "in_progress", "progress": 40} if self.holding else {"status": "completed", "progress": 100}
        return JSONResponse({"id": job, "inference_time_s": 1.5, **state})
