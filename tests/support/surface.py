"""The public surface of the omni_sm_serve that Python finds, as plain data. `scripts/snapshot` runs this on a release.

Nothing here names a private class or module, or records an annotation, so that those are free to change.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import os
import pkgutil
import re
import signal
import socket
import subprocess
import sys
import tempfile
import tomllib
import typing
from pathlib import Path

import httpx
import pydantic
import pydantic_core
import typer
import yaml
from prometheus_client.parser import text_string_to_metric_families
from websockets.exceptions import ConnectionClosed

import omni_sm_serve
from tests.support.adapters import write_adapter, write_safetensors
from tests.support.fake_engine import FakeEngine
from tests.support.servers import Client, run_app, wait_until

ROOT = Path(omni_sm_serve.__file__).parents[1]
_PROTOCOLS = {"__call__", "__iter__", "__enter__", "__exit__", "__aiter__", "__aenter__", "__aexit__"}


def collect():
    with tempfile.TemporaryDirectory() as scratch:
        return {
            "exports": _exports(),
            "commands": _commands() | _tiny_command(Path(scratch, "tiny")),
            "settings": _settings(),
            **_observe_gateway(Path(scratch)),
        }


def breaks(old, new, where=""):
    """Yields what a user of `old` would miss in `new`. A list is a set that may grow, with two exceptions."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{where} > {key}")
            else:
                yield f"{where} > {key} is gone"
    elif not (isinstance(old, list) and isinstance(new, list)):
        if old != new:
            yield f"{where} was {old!r}, and is {new!r}"
    elif where.endswith("> by position"):
        if new[: len(old)] != old:
            yield f"{where} was {old}, and is {new}"
    elif where.endswith("> required"):
        yield from (f"{where} has gained {name}" for name in new if name not in old)
    else:
        yield from (f"{where} has lost {item}" for item in old if item not in new)


def _exports():
    names = ["omni_sm_serve.engine.reporter.ProfileReporter"]
    for module in ("omni_sm_serve", "omni_sm_serve.aws"):
        names += [f"{module}.{name}" for name in importlib.import_module(module).__all__]
    return {name: describe(pkgutil.resolve_name(name)) for name in sorted(names)}


def describe(value):
    if inspect.isclass(value):
        return _class(value)
    if callable(value):
        return _function(value)
    return {"kind": type(value).__name__, "value": sorted(value) if isinstance(value, set | frozenset) else repr(value)}


def _class(cls):
    found = {"kind": "class", **_parameters(cls), "attributes": [], "methods": {}}
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        if field.name.startswith("_"):
            continue
        found["attributes"].append(field.name)
        if field.default_factory is not dataclasses.MISSING:
            found["defaults"][field.name] = _literal(field.default_factory())
    for name, member in inspect.getmembers(cls):
        if name in found["attributes"] or (name.startswith("_") and name not in _PROTOCOLS):
            continue
        if inspect.isroutine(member) and not isinstance(member, functools.cached_property):
            takes_self = inspect.isfunction(inspect.getattr_static(cls, name))
            found["methods"][name] = _function(member, skip=takes_self)
        else:
            found["attributes"].append(name)
    return found


def _function(function, skip=0):
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    return {"kind": kind, **_parameters(function, skip)}


def _parameters(function, skip=0):
    found = {"by position": [], "by name": [], "required": [], "defaults": {}}
    if getattr(function, "_is_protocol", False):
        return found
    for parameter in list(inspect.signature(function).parameters.values())[skip:]:
        if parameter.kind is parameter.VAR_POSITIONAL:
            found["by position"].append("*")
        elif parameter.kind is parameter.VAR_KEYWORD:
            found["by name"].append("**")
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                found["by position"].append(parameter.name)
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                found["by name"].append(parameter.name)
            if parameter.default is parameter.empty:
                found["required"].append(parameter.name)
            else:
                found["defaults"][parameter.name] = _literal(parameter.default)
    return found


def _literal(value):
    if value is None or isinstance(value, str | int | float):
        return value
    return "a function" if callable(value) else repr(value)


def _commands():
    found = {}
    for name, target in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"].items():
        (app,) = [it for it in pkgutil.resolve_name(target).__globals__.values() if isinstance(it, typer.Typer)]
        found |= _command(name, typer.main.get_command(app))
    return found


def _command(name, command):
    found = {"by position": [], "required": [], "takes": {}, "defaults": {}}
    hints = typing.get_type_hints(command.callback)
    for parameter in command.params:
        is_argument = parameter.param_type_name == "argument"
        spellings = [parameter.name] if is_argument else [*parameter.opts, *parameter.secondary_opts]
        found["takes"] |= dict.fromkeys(spellings, _takes(parameter, hints[parameter.name]))
        if is_argument:
            found["by position"] += spellings
        if parameter.required:
            found["required"].append(max(spellings, key=len))
        else:
            found["defaults"][max(spellings, key=len)] = _plain(parameter.default)
    commands = {name: found}
    for word, inner in getattr(command, "commands", {}).items():
        commands |= _command(f"{name} {word}", inner)
    return commands


def _takes(parameter, hint):
    """Choices are read from the hint, as each version of typer keeps them in another place."""
    if getattr(parameter, "is_flag", False):
        return "nothing"
    for kind in (hint, *typing.get_args(hint)):
        if isinstance(kind, enum.EnumType):
            return _plain(list(kind))
        if typing.get_origin(kind) is typing.Literal:
            return list(typing.get_args(kind))
    return "values" if parameter.multiple or parameter.nargs == -1 else "a value"


def _plain(value):
    return pydantic_core.to_jsonable_python(value)


def _tiny_command(folder):
    command = [sys.executable, "-m", "omni_sm_serve.tiny"]
    text = subprocess.check_output([*command, "--help"], text=True, cwd=ROOT)
    usage = re.search(r"usage: python -m \S+(.*?)\n\n", text, re.DOTALL)[1]
    # A model that is there is not built again, so this needs no torch.
    for word in re.findall(r"\w[\w-]*", text):
        (folder / word).mkdir(parents=True, exist_ok=True)
    built = subprocess.check_output([*command, folder], text=True, cwd=ROOT)
    found = {
        "by position": re.findall(r"\w+", re.sub(r"\[-.*?\]", "", usage)),
        "required": re.sub(r"\[.*?\]", "", usage).split(),
        "models": [Path(line).name for line in built.splitlines()],
    }
    return {"python -m omni_sm_serve.tiny": found}


def _settings():
    """The defaults of our pydantic fields that go by the name of a variable."""
    assert omni_sm_serve.SageMakerMiddleware  # loads them
    found, models = {}, [pydantic.BaseModel]
    while models:
        model = models.pop()
        models += model.__subclasses__()
        for field in model.model_fields.values() if model.__module__.startswith("omni_sm_serve.") else ():
            for name in getattr(field.validation_alias, "choices", [field.validation_alias]):
                if isinstance(name, str) and name.isupper():
                    found[name] = _plain(field.get_default(call_default_factory=True))
    return dict(sorted(found.items()))


def _observe_gateway(scratch):
    with _gateway(scratch) as client:
        client.invoke("/v1/videos/sync", {"prompt": "a fox", "lora": "ink", "no_such_field": 1})
        client.invoke("/no/such/route", {})
        routes = {path: methods for path in _paths_to_try() if (methods := _methods(client, path))}
        wait_until(lambda: not client.metric("omni_sm_open_sockets"))
        metrics = _metrics(client.get("/metrics").text)
    return {"routes": routes, "log fields": _log_fields(scratch / "stdout"), "metrics": metrics}


@contextlib.contextmanager
def _gateway(scratch):
    """A client of `uvicorn omni_sm_serve.app:app`, which has warmed up a fake engine."""
    model = scratch / "model"
    shapes = {f"transformer_blocks.{index}.attn.to_q.weight": [8, 8] for index in range(2)}
    write_safetensors(model / "transformer" / "diffusion_pytorch_model.safetensors", shapes)
    write_adapter(model / "adapters" / "ink")
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = str(placeholder.getsockname()[1])
    command = [sys.executable, "-m", "uvicorn", "omni_sm_serve.app:app", "--port", port, "--log-level", "warning"]
    with (
        run_app(FakeEngine()) as upstream,
        (scratch / "stdout").open("wb") as stdout,
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        settings = {"OMNI_SM_UPSTREAM": upstream, "OMNI_SM_MODEL_DIR": str(model), "SM_VLLM_ENABLE_LORA": "true"}
        with subprocess.Popen(command, env=os.environ | settings, stdout=stdout, cwd=ROOT) as server:

            def ready():
                assert server.poll() is None, "uvicorn has exited"
                with contextlib.suppress(httpx.TransportError):
                    return client.get("/ping").status_code == 200

            try:
                wait_until(ready, 60)
                yield client
                server.send_signal(signal.SIGINT)  # after SIGTERM, uvicorn skips exit handlers such as coverage's
                server.wait(30)
            finally:
                server.kill()


def _paths_to_try():
    documented = re.findall(r"`(/[\w/{}]+)`", (ROOT / "docs/routes.md").read_text())
    return sorted({*documented, *omni_sm_serve.WS_ALLOWED_PATHS})


def _methods(client, template):
    path = re.sub(r"{\w+}", "x", template)
    statuses = {method: client.request(method, path, json={}).status_code for method in ("GET", "POST", "DELETE")}
    # One 404 may be about the thing named in the path.
    is_route = not set(statuses.values()) <= {403, 404}
    methods = [method for method, status in statuses.items() if is_route and status != 405]
    with client.socket(path) as websocket, contextlib.suppress(ConnectionClosed):
        websocket.send("{}")
        websocket.recv(10)
        methods.append("WebSocket")
    return methods


def _log_fields(file):
    """The JSON type of each field. Of the messages, only "request" is for machines."""
    found = {"request": {}, "other lines": {}}
    for line in map(json.loads, file.read_text().splitlines()):
        found["request" if line["message"] == "request" else "other lines"] |= _types(line)
    return found


def _types(fields, prefix=""):
    names = {str: "string", int: "number", float: "number", bool: "boolean", list: "list"}
    found = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            found |= _types(value, f"{prefix}{name}.")
        elif value is not None:
            found[prefix + name] = names[type(value)]
    return found


def _metrics(text):
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if not family.name.startswith("vllm")
    }


if __name__ == "__main__":
    yaml.SafeDumper.add_representer(
        list, lambda dumper, it: dumper.represent_sequence("tag:yaml.org,2002:seq", it, True)
    )
    yaml.safe_dump(_plain(collect()), sys.stdout, sort_keys=False, width=100)
