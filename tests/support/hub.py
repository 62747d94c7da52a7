"""A stand-in for the Hugging Face hub on loopback, which serves the folders under `root` as models."""

import hashlib

from starlette.applications import Starlette
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Route

COMMIT = "c" * 40


class Hub:
    """`downloads` lists the files that were read. Those in `damaged` arrive as zeros, and `gated` ones never."""

    def __init__(self, root):
        self.root, self.downloads, self.damaged, self.gated = root, [], set(), set()
        model = "/api/models/{owner}/{name}"
        self.app = Starlette(
            routes=[
                Route(model, self._found(self._info)),
                Route(model + "/revision/{revision}", self._found(self._info)),
                Route(model + "/tree/{revision}", self._found(self._tree)),
                Route(model + "/tree/{revision}/{path:path}", self._found(self._tree)),
                Route("/{owner}/{name}/resolve/{revision}/{path:path}", self._found(self._file)),
            ]
        )

    def _found(self, answer):
        async def endpoint(request):
            given = request.path_params
            hub_id = f"{given['owner']}/{given['name']}"
            if not (self.root / hub_id).is_dir():
                return _refusal(404, "RepoNotFound")
            if given.get("revision", COMMIT) not in (COMMIT, "main"):
                return _refusal(404, "RevisionNotFound")
            return answer(request, hub_id, self.root / hub_id / given.get("path", ""))

        return endpoint

    def _info(self, request, hub_id, path):
        return JSONResponse({"id": hub_id, "sha": COMMIT})

    def _tree(self, request, hub_id, path):
        paths = path.rglob("*") if request.query_params.get("recursive", "").lower() == "true" else path.iterdir()
        return JSONResponse([_entry(it) | {"path": str(it.relative_to(self.root / hub_id))} for it in paths])

    def _file(self, request, hub_id, path):
        if hub_id in self.gated:
            return _refusal(403, "GatedRepo")
        self.downloads.append(name := request.path_params["path"])
        return Response(bytes(path.stat().st_size)) if name in self.damaged else FileResponse(path)


def _entry(path):
    if path.is_dir():
        return {"type": "directory", "oid": COMMIT}
    data = path.read_bytes()
    entry = {"type": "file", "size": len(data), "oid": hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()}
    if path.suffix == ".safetensors":
        entry |= {"oid": COMMIT, "lfs": {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 99}}
    return entry


def _refusal(status, code):
    return JSONResponse({"error": code}, status, {"X-Error-Code": code})
