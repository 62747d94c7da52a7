"""The package as users install it. Nothing can be downloaded here, so dependencies are linked from this environment."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from omni_sm_serve import __version__
from omni_sm_serve.engine.process import free_port
from tests.support.media import distance, image_of
from tests.support.servers import Client

pytestmark = pytest.mark.tier("ci")

ROOT = Path(__file__).parents[2]
UV = shutil.which("uv", path=f"{ROOT}/.venvs/uv/bin:{os.environ['PATH']}")
OFFLINE = ("--offline", "--no-cache", "--no-build-isolation")
DEPENDENCIES = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
SITE = sysconfig.get_path("purelib")
STEM = f"omni_sm_serve-{__version__}"
IMAGES = "/v1/images/generations"
BODY = {"prompt": "a red fox", "size": "96x64", "num_inference_steps": 2, "seed": 7}


def run(*command, **variables):
    environment = os.environ | {"PYTHONPATH": ""} | variables
    done = subprocess.run(command, env=environment, cwd="/", capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def link(requirements, folder, extras=()):
    """Links into `folder` what these need, and nothing else: an undeclared dependency stays missing."""
    for requirement in map(Requirement, requirements):
        if requirement.marker and not any(requirement.marker.evaluate({"extra": name}) for name in ("", *extras)):
            continue
        package = metadata.distribution(requirement.name)
        names = {file.parts[0] for file in package.files} - {"..", "__pycache__"}
        if new := [name for name in names if not (folder / name).exists()]:
            for name in new:
                (folder / name).symlink_to(package.locate_file(name))
            link(package.requires or (), folder, requirement.extras)


def site_of(environment):
    return next(environment.glob("lib/python3*/site-packages"))


@pytest.fixture(scope="module")
def dist(tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    assert UV, "uv is not installed. scripts/test installs it."
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", *OFFLINE, "--python", sys.executable, "--out-dir", folder, ROOT)
    return folder


@pytest.fixture(scope="module")
def install(dist, tmp_path_factory):
    """`install("wheel")` or `install("git")` gives a new virtual environment with the package and no extra."""
    # A repository of the files as they are now, which the checkout's own history may not have yet.
    run("tar", "-xf", dist / f"{STEM}.tar.gz", "-C", dist)
    repository = dist / STEM
    git = ("git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(*git, *arguments, GIT_CONFIG_GLOBAL=os.devnull)
    sources = {"wheel": dist / f"{STEM}-py3-none-any.whl", "git": f"git+{repository.as_uri()}"}
    backend = tmp_path_factory.mktemp("backend")
    link(["hatchling"], backend)

    def install(source):
        folder = tmp_path_factory.mktemp(source)
        venv.create(folder, symlinks=True)
        run(UV, "pip", "install", *OFFLINE, "--no-deps", "--python", folder, sources[source], PYTHONPATH=str(backend))
        link(DEPENDENCIES, site_of(folder))
        return folder

    return install


@pytest.fixture(scope="module", params=["wheel", "git"])
def without_engine(request, install):
    return install(request.param)


@pytest.fixture(autouse=True)
def outside_the_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def package_files(parent):
    files = (file for file in (parent / "omni_sm_serve").rglob("*") if file.is_file() and file.suffix != ".pyc")
    return {str(file.relative_to(parent)) for file in files}


def test_the_wheel_holds_the_package_and_nothing_else(dist):
    with zipfile.ZipFile(dist / f"{STEM}-py3-none-any.whl") as wheel:
        names = {name for name in wheel.namelist() if not name.startswith(f"{STEM}.dist-info/")}
    assert names == package_files(ROOT)
    assert "omni_sm_serve/py.typed" in names


def test_the_sdist_can_build_the_image_and_run_the_tests_and_holds_no_leftovers(dist):
    with tarfile.open(dist / f"{STEM}.tar.gz") as sdist:
        names = {name.removeprefix(f"{STEM}/") for name in sdist.getnames()}
    assert names >= {"README.md", "docker/Dockerfile", ".dockerignore", "scripts/test", "constraints/engine.txt"}
    assert names >= {"tests/conftest.py", *package_files(ROOT)}
    leftovers = {".git", ".venvs", "__pycache__", ".mypy_cache", "demo-output", "dist"}
    assert [name for name in names if leftovers.intersection(name.split("/"))] == []


def test_the_command_line_works_without_any_extra(without_engine):
    script = without_engine / "bin" / "omni-sm-serve"
    assert package_files(site_of(without_engine)) == package_files(ROOT)
    assert run(script, "--version") == f"omni-sm-serve {__version__}\n"
    assert "doctor" in run(script, "--help")


def test_without_the_engine_serve_says_what_to_install(without_engine, start_process):
    with start_process(
        "image", {"command": [without_engine / "bin" / "omni-sm-serve", "serve"]}, PYTHONPATH=""
    ) as server:
        assert server.process.wait(60) == 1
        assert 'pip install "torch" "vllm-omni==0.28.0" "vllm==0.28.0"' in server.last_message()


def test_without_the_engine_uvicorn_serves(without_engine, start_process, served):
    upstream, port = served("image"), free_port()
    command = [without_engine / "bin" / "python", "-m", "uvicorn", "omni_sm_serve.app:app", "--port", str(port)]
    with start_process(
        "image", {"command": command, "port": port}, PYTHONPATH="", OMNI_SM_UPSTREAM=upstream.url
    ) as server:
        server.wait_until_ready(120)
        with Client(server.url) as client:
            assert distance(image_of(client.invoke(IMAGES, BODY)), image_of(upstream.invoke(IMAGES, BODY))) == 0


@pytest.mark.tier("full")
def test_with_the_engine_serve_serves(install, launch):
    folder = install("wheel")
    # Python reads no .pth file in a folder that is added this way, so the checkout stays out of sight.
    (site_of(folder) / "engine.pth").write_text(SITE)
    assert str(ROOT) not in run(folder / "bin" / "python", "-c", "import sys; print(*sys.path, sep='\\n')").split("\n")
    with launch("image", {"command": [folder / "bin" / "omni-sm-serve", "serve"]}, PYTHONPATH="") as server:
        server.wait_until_ready(400)
        with Client(server.url) as client:
            plain, inked = (image_of(client.invoke(IMAGES, BODY | more)) for more in ({}, {"lora": "ink"}))
    assert plain.shape == (64, 96, 3)
    assert distance(plain, inked) > 1
