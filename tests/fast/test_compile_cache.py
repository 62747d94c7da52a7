import contextlib
import io
import re
import shutil
import tarfile
import threading
from hashlib import sha256
from pathlib import Path

import psutil
import pytest

from omni_sm_serve.engine import compile_cache, fingerprint
from omni_sm_serve.engine.compile_cache import CompileCache
from omni_sm_serve.engine.gpus import Gpu
from omni_sm_serve.settings import Settings
from omni_sm_serve.store import open_store, records
from tests.support.fake_vllm import launched, serving
from tests.support.servers import wait_until

H100 = Gpu("0", "H100", "80 GB", 9.0, "580.65")


@pytest.fixture
def machine(tmp_path, model_dir, monkeypatch):
    """`machine(store, **variables)` is a new instance. It gives its cache, and the path of a kernel."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("OMNI_SM_MODEL_DIR", str(model_dir))

    def machine(location, gpu=H100, **variables):
        shutil.rmtree(tmp_path / "home", ignore_errors=True)
        with monkeypatch.context() as patch:
            patch.setattr(fingerprint, "visible_gpus", lambda: [gpu])
            for name, value in ({"OMNI_SM_STORE": location} | variables).items():
                patch.setenv(name, value)
            settings = Settings.from_env()
            cache = CompileCache(store := open_store(settings.store))
            cache.store = store
            store.create()
            cache.variables = cache.restore(settings, "0.28.0")
        return cache, Path(cache.variables["TRITON_CACHE_DIR"], "a", "kernel")

    return machine


def compile_and_serve(cache, kernel):
    kernel.parent.mkdir(parents=True, exist_ok=True)
    kernel.write_text("code")
    cache.note_ready()
    wait_until(lambda: "omni-sm-cache" not in [thread.name for thread in threading.enumerate()])
    return cache.store.entries(records.COMPILED)[0].key


def test_second_instance_gets_the_first_ones_code(machine, location, model_dir):
    compile_and_serve(*machine(location))
    (model_dir / "adapters" / "new.safetensors").touch()
    _, kernel = machine(location, VLLM_HOST_IP="10.0.0.2", SM_VLLM_PORT="9000", OMNI_SM_MAX_QUEUE="3")
    assert kernel.read_text() == "code"


def test_code_is_not_used_where_anything_that_it_depends_on_differs(machine, tmp_path, model_dir, monkeypatch):
    store = str(tmp_path / "store")
    compile_and_serve(*machine(store))
    for change in (
        {"gpu": H100._replace(name="L4")},
        {"gpu": H100._replace(driver="590.1")},
        {"SM_VLLM_DTYPE": "float16"},
        {"DIFFUSION_ATTENTION_BACKEND": "TORCH_SDPA"},
        {"SM_VLLM_MODEL": "org/other"},
    ):
        assert not machine(store, **change)[1].exists(), change
    (model_dir / "config.json").write_text("{}")
    assert not machine(store)[1].exists()
    (model_dir / "config.json").unlink()
    assert machine(store)[1].exists()
    (info := tmp_path / "site/torch-9.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: torch\nVersion: 9\n")
    monkeypatch.syspath_prepend(info.parent)
    assert not machine(store)[1].exists()


def escaping(_):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as tar:
        tar.addfile(tarfile.TarInfo("../../../escaped"))
    return records.pack(records.Archive(sha256=sha256(buffer.getvalue()).hexdigest()), buffer.getvalue())


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"x", escaping])
def test_damaged_cache_costs_only_time_and_is_replaced(machine, tmp_path, logged, damage):
    store = str(tmp_path / "store")
    file = Path(store, compile_and_serve(*machine(store)))
    file.write_bytes(damage(file.read_bytes()))
    cache, kernel = machine(store)
    assert "costs only time" in logged.text
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    compile_and_serve(cache, kernel)
    assert machine(store)[1].read_text() == "code"


def test_slow_store_costs_only_time(machine, bucket, logged, monkeypatch):
    compile_and_serve(*machine(bucket.store))
    monkeypatch.setattr(compile_cache, "_DOWNLOAD_SECONDS", 0.1)
    go = threading.Event()
    bucket.weather.before = lambda *_: go.wait(20) and None
    assert not machine(bucket.store)[1].exists()
    assert "did not arrive" in logged.text
    go.set()


def test_discarded_cache_is_not_restored_even_if_it_could_not_be_removed(machine, bucket):
    compile_and_serve(*machine(bucket.store))
    cache, kernel = machine(bucket.store)
    bucket.weather.before = lambda method, _: method == "DELETE" and (403, "AccessDenied")
    cache.discard()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fingerprint, "visible_gpus", lambda: [H100])
        assert cache.restore(Settings.from_env(), "0.28.0") == cache.variables
    assert not kernel.exists()


# An engine that cannot load a cached kernel unless that is sound. It dies, or with LAZY fails its LAZY-th render on.
COMPILER = """
import os, pathlib, sys
kernel = pathlib.Path(os.environ["TRITON_CACHE_DIR"], "kernel")
print("Engine start, cached:", kernel.exists())
if "BROKEN" in os.environ or (kernel.exists() and kernel.read_text() != "sound"):
    import itertools, benchmarks.apps
    from starlette.responses import Response
    first_bad, renders, sound = int(os.environ.get("LAZY") or sys.exit(7)), itertools.count(1), benchmarks.apps.engine
    async def engine(scope, *rest):
        fails = scope["method"] == "POST" and next(renders) >= first_bad
        await (Response(status_code=500) if fails else sound)(scope, *rest)
    benchmarks.apps.engine = engine
kernel.parent.mkdir(parents=True, exist_ok=True)
kernel.write_text(os.environ.get("KERNEL", "sound"))
"""


@pytest.fixture
def new_instance(tmp_path):
    """`new_instance(serving, **variables)` runs `serve`. Its `starts()` tell whether each had a cache."""
    log, home = tmp_path / "log", tmp_path / "home"

    @contextlib.contextmanager
    def new_instance(way, keeps_disk=False, **variables):
        if not keeps_disk:
            shutil.rmtree(home, ignore_errors=True)
        variables |= {"OMNI_SM_STORE": str(tmp_path / "store"), "XDG_CACHE_HOME": str(home), "OMNI_SM_CPU": "true"}
        with log.open("w") as output, way(tmp_path / "site", output, COMPILER, **variables) as (process, _):
            yield process

    new_instance.starts = lambda: re.findall(r"Engine start, cached: (\w+)", log.read_text())
    new_instance.wait_for = lambda text: wait_until(lambda: text in log.read_text(), 30)
    return new_instance


def test_cache_that_kills_the_engine_costs_one_start_and_is_replaced(new_instance, tmp_path):
    with new_instance(serving, KERNEL="cut short"):
        new_instance.wait_for("Stored the compile cache")
    with new_instance(serving) as process:
        new_instance.wait_for("Stored the compile cache")
        process.terminate()
        assert (process.wait(30), new_instance.starts()) == (0, ["True", "False"])
    with new_instance(serving) as process:
        (engine,) = [child for child in psutil.Process(process.pid).children() if "serve" in child.cmdline()]
        engine.kill()
        assert (process.wait(30), new_instance.starts()) == (1, ["True"])
    assert list(tmp_path.glob("store/compiled/[0-9a-f]*"))


@pytest.mark.parametrize("first_bad", ["1", "2"], ids=["alone", "in a batch"])
@pytest.mark.tier("ci")
def test_cache_that_fails_the_warm_up_is_replaced_too(new_instance, first_bad):
    with new_instance(serving, OMNI_SM_WARMUP="", KERNEL="cut short"):
        new_instance.wait_for("Stored the compile cache")
    with new_instance(serving, OMNI_SM_WARMUP="", LAZY=first_bad):
        new_instance.wait_for("Stored the compile cache")
        assert new_instance.starts() == ["True", "False"]


@pytest.mark.tier("ci")
def test_engine_that_fails_every_warm_up_does_not_start_and_stores_no_cache(new_instance, tmp_path):
    with new_instance(launched, OMNI_SM_WARMUP="", BROKEN="1", LAZY="1", KERNEL="cut short") as process:
        assert (process.wait(30), list(tmp_path.glob("store/compiled/*"))) == (1, [])
        new_instance.wait_for("failed in the warm-up")
    with new_instance(serving, keeps_disk=True, OMNI_SM_WARMUP=""):  # and what it left on the disk stops no start
        assert new_instance.starts() == ["True", "False"]


@pytest.mark.tier("ci")
def test_fault_that_is_not_the_caches_stops_the_second_start(new_instance):
    with new_instance(serving):
        new_instance.wait_for("Stored the compile cache")
    for starts in (["True", "False"], ["False"]):
        with new_instance(launched, BROKEN="1") as process:
            assert (process.wait(30), new_instance.starts()) == (1, starts)


@pytest.mark.tier("ci")
def test_server_that_fails_leaves_the_cache_of_its_neighbour(new_instance, tmp_path):
    with new_instance(serving):
        new_instance.wait_for("Stored the compile cache")
        with new_instance(launched, keeps_disk=True, BROKEN="1") as process:
            assert process.wait(30) == 1
        assert list(tmp_path.glob("home/*/*/triton/kernel"))


@pytest.mark.tier("ci")
def test_signal_between_the_two_starts_is_not_lost(new_instance):
    with new_instance(serving, KERNEL="cut short"):
        new_instance.wait_for("Stored the compile cache")
    with new_instance(launched) as process:
        new_instance.wait_for("exited with status 7")
        process.terminate()
        assert process.wait(30) == 0


def test_folders_that_the_base_image_sets_do_not_keep_the_code_out_of_the_store(machine, tmp_path):
    cache, _ = machine(str(tmp_path / "store"), TORCHINDUCTOR_CACHE_DIR="/base/a", VLLM_CACHE_ROOT="/base/b")
    for name in ("TORCHINDUCTOR_CACHE_DIR", "VLLM_CACHE_ROOT"):
        assert cache.variables[name].startswith(str(tmp_path / "home"))
