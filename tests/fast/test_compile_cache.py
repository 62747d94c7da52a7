import io
import shutil
import tarfile
import threading
from hashlib import sha256
from pathlib import Path

import pytest

from omni_sm_serve.engine import compile_cache, fingerprint
from omni_sm_serve.engine.compile_cache import CompileCache
from omni_sm_serve.engine.gpus import Gpu
from omni_sm_serve.settings import Settings
from omni_sm_serve.store import open_store, records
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


def test_only_a_start_that_fails_with_the_cache_removes_it(machine, location):
    compile_and_serve(*machine(location))
    cache, _ = machine(location)
    cache.note_ready()
    cache.note_failure()
    cache, kernel = machine(location)
    assert kernel.exists()
    cache.note_failure()
    assert not machine(location)[1].exists()


def test_users_own_cache_folder_stays_theirs(machine, tmp_path):
    cache, _ = machine(str(tmp_path / "store"), TORCHINDUCTOR_CACHE_DIR="/mine")
    assert cache.variables.keys() == {"TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "CUDA_CACHE_PATH"}
