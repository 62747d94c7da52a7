"""`package`, from a folder and from a stand-in for the hub, to moto's S3."""

import json
import os
import shlex
import shutil

import pytest
from huggingface_hub import constants, file_download, utils
from typer.testing import CliRunner

from omni_sm_serve import models
from omni_sm_serve.cli import app
from omni_sm_serve.errors import OmniError
from omni_sm_serve.packaging import prefix, selection
from tests.support.adapters import write_adapter, write_kohya, write_safetensors
from tests.support.hub import Hub
from tests.support.sagemaker import BUCKET
from tests.support.servers import run_app

WEIGHTS, INDEX = "transformer/diffusion_pytorch_model.safetensors", "model_index.json"
KLEIN = "black-forest-labs/FLUX.2-klein-4B"
NEEDED = {INDEX, WEIGHTS, "LICENSE.md", "tokenizer/empty.txt"}
INK = {"adapters/ink/adapter_config.json", "adapters/ink/adapter_model.safetensors"}


class Place:
    """An empty prefix, and the command that fills it."""

    def __init__(self, client):
        self.s3, self.uri = client, f"{client.store}/"
        self.folder = self.uri.removeprefix(f"s3://{BUCKET}/")

    def package(self, *arguments):
        self.s3.weather.calls.clear()
        command = ["package", str(arguments[0]), self.uri, *map(str, arguments[1:])]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    def called(self, method):
        return [path.partition(self.folder)[2] for called, path in self.s3.weather.calls if called == method]

    def put(self, name, data=b""):
        self.s3.put_object(Bucket=BUCKET, Key=self.folder + name, Body=data)

    def contents(self):
        keys = [it["Key"] for it in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=self.folder).get("Contents", ())]
        return {
            key.removeprefix(self.folder): self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys
        }

    def deny(self, method, ending):
        self.s3.weather.before = lambda verb, path: (403, "AccessDenied") * (verb == method and path.endswith(ending))


@pytest.fixture
def place(s3, bucket):
    return Place(bucket)


@pytest.fixture
def model(tmp_path):
    folder = tmp_path / "hub" / KLEIN
    write_weights(folder)
    (folder / INDEX).write_text(json.dumps({"_class_name": "Flux2KleinPipeline"}))
    for name in ("LICENSE.md", "README.md", ".git/config", "flux-2-klein-4b.safetensors", "tokenizer/empty.txt"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("" if "empty" in name else name)
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path / "hub")
    reset_sessions = getattr(utils, "reset_sessions", lambda: None)  # before 1.0, a session stays offline or online
    with run_app(hub.app) as url:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        settings = {"ENDPOINT": str(url), "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for name, value in (settings | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}).items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)  # 0.x has a copy
        reset_sessions()
        yield hub
        reset_sessions()


def write_weights(folder, rows=1):
    shapes = {"transformer_blocks.0.attn.to_q.weight": [8, 8], "filler": [rows]}
    write_safetensors(folder / WEIGHTS, shapes)


def deploy_options(done):
    return shlex.split(done.stdout.splitlines()[-1].partition('"$ROLE"')[2])


@pytest.mark.parametrize(
    ("pipeline", "kept", "dropped"),
    [
        (
            "StableDiffusion3Pipeline",
            f"{WEIGHTS} lightning.safetensors text_encoder/model.safetensors "
            "text_encoder_3/model.safetensors.index.json "
            "text_encoder_3/model-00001-of-00002.safetensors vae/diffusion_pytorch_model.fp16.safetensors NOTICE.md",
            "sd3.5_medium.safetensors text_encoders/clip_g.safetensors text_encoder/model.fp16.safetensors demo.JPG "
            "text_encoder_3/model.fp16-00001-of-00002.safetensors text_encoder_3/model.safetensors.index.fp16.json "
            "text_encoder/pytorch_model.bin text_encoder/flax_model.msgpack transformer/diffusion_pytorch_model.bin",
        ),
        ("StableAudioPipeline", f"{WEIGHTS} text_encoder/model.safetensors", "model.safetensors vae_model.ckpt"),
        ("StableAudioPipeline", "model.safetensors model.ckpt", ""),
        ("FluxPipeline", f"{WEIGHTS} flux1-turbo-lora.safetensors", "flux1-dev.safetensors ae.safetensors"),
        ("LTX2Pipeline", f"{WEIGHTS} ltx-2-spatial-upscaler-x2-1.0.safetensors", "demo.mp4"),
        ("BagelPipeline", "ema.safetensors ae.safetensors llm_config.json model.safetensors.index.json", ".cache/a"),
        ("", "llm.pt flow.decoder.estimator.fp32.onnx CosyVoice-BlankEN/model.safetensors", "asset/dingding.png"),
        ("", "model.safetensors speech_tokenizer/pytorch_model.bin spk_dict.pt assets/ref.wav", "pytorch_model.bin"),
        ("", "pytorch_model.bin model.safetensors.index.json", "training_args.bin checkpoint-5/model.safetensors"),
    ],
)
def test_only_what_the_engine_surely_never_loads_is_left_out(pipeline, kept, dropped):
    copies = models.of_pipeline(pipeline)[0].redundant_files
    assert selection.left_out(f"{kept} {dropped}".split(), copies).keys() == set(dropped.split())


def test_snapshot_of_links_goes_up_with_its_adapters_and_says_what_stays_and_what_is_next(place, model, tmp_path):
    snapshot = tmp_path / f"models--{KLEIN.replace('/', '--')}/snapshots/abc"
    shutil.copytree(model, snapshot, copy_function=os.symlink)
    (write_adapter(snapshot / "adapters/ink") / "optimizer.pt").write_text("state")
    (snapshot / "adapters/link.safetensors").symlink_to(write_adapter(tmp_path / "a") / "adapter_model.safetensors")
    for name in ("", "transformer/"):
        place.put(name)
    done = place.package(snapshot, "--adapter", f"öl={write_kohya(tmp_path / 'v2.safetensors')}", "--keep", "READ*")
    link = {"adapters/link/link.safetensors", "adapters/link/adapter_config.json"}
    assert place.contents().keys() == NEEDED | INK | link | {"adapters/öl/v2.safetensors", "README.md"}
    assert all(place.contents()[name] == (model / name).read_bytes() for name in NEEDED)
    assert all(name in done.stderr for name in (".git", "flux-2-klein-4b.safetensors", "adapters/ink/optimizer.pt"))
    names = ["--env", f"SM_VLLM_SERVED_MODEL_NAME={KLEIN}", "--env", "SM_VLLM_ENABLE_LORA=true"]
    assert deploy_options(done) == ["--model", "flux2-klein", "--model-data", place.uri, *names]


def test_rerun_sends_only_what_is_missing_or_changed_and_the_entry_file_last(place, model, tmp_path):
    place.deny("PUT", WEIGHTS)
    with pytest.raises(OmniError, match=r"(?s)s3:PutObject.*again to resume"):
        place.package(model)
    assert place.contents().keys() == NEEDED - {WEIGHTS, INDEX}
    place.s3.weather.clear()
    place.package(model)
    assert place.called("PUT") == [WEIGHTS, INDEX]
    place.package(model, "--adapter", write_adapter(tmp_path / "ink"))
    assert (place.called("PUT"), place.called("DELETE")) == (sorted(INK), [])
    place.package(model, "--adapter", write_adapter(tmp_path / "ink", lora_alpha=8))
    assert (place.called("PUT"), place.called("DELETE")[:0:-1]) == (sorted(INK), sorted(INK))
    done = place.package(model)
    assert (place.called("PUT"), place.called("DELETE"), "unchecked: ink" in done.stdout) == ([], [], True)


def test_new_version_that_breaks_off_leaves_nothing_of_the_old_one_and_cannot_start(place, model):
    (model / "old.pt").write_text("old")
    place.package(model)
    before = place.contents()
    (model / "old.pt").unlink()
    write_weights(model, rows=2)
    place.deny("POST", "")
    with pytest.raises(OmniError, match="s3:PutObject"):
        place.package(model)
    assert place.contents() == before
    place.deny("PUT", WEIGHTS)
    with pytest.raises(OmniError, match="incomplete"):
        place.package(model)
    assert place.contents().keys() == NEEDED - {WEIGHTS, INDEX}


def test_prefix_with_anything_else_in_it_is_left_alone(place, model, tmp_path):
    place.package(model)
    other = shutil.copytree(model, tmp_path / "other")
    assert "sent 0 files" in place.package(other).stdout
    write_weights(other, rows=2)
    with pytest.raises(OmniError, match=r"another model, from .*klein"):
        place.package(other)
    place.put("notes.txt", b"mine")
    with pytest.raises(OmniError, match=r"holds notes\.txt"):
        place.package(model)
    place.uri = place.uri.removesuffix("store/")
    with pytest.raises(OmniError, match="holds store/"):
        place.package(model)
    assert place.contents().keys() == NEEDED | {"notes.txt"}


def test_bad_input_is_refused_before_aws_is_called(place, model, tmp_path):
    def refusal(*arguments):
        with pytest.raises(OmniError) as caught:
            place.package(*arguments)
        assert place.s3.weather.calls == []
        return str(caught.value)

    ink, foreign = write_adapter(tmp_path / "ink"), write_kohya(tmp_path / "x.safetensors", layer="other_7_to_q")
    assert "lora_unet_other_7" in refusal(model, "--adapter", foreign)
    assert "2 adapters are called 'ink'" in refusal(model, "--adapter", ink, "--adapter", ink)
    assert "plain name" in refusal(model, "--adapter", f"../x={ink}")
    assert "neither on this machine" in refusal(model, "--adapter", tmp_path / "absent")
    assert "matches no file" in refusal(model, "--keep", "absent*")
    assert "is an adapter" in refusal(ink)
    assert "no weights" in refusal(model / "tokenizer")
    assert "flux2-klein" in refusal("flux2-kline")
    assert "HF_HUB_OFFLINE" in refusal("flux2-klein")
    (model / WEIGHTS).write_bytes((model / WEIGHTS).read_bytes()[:-1])
    assert "copy it again" in refusal(model)
    (model / WEIGHTS).write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "git lfs pull" in refusal(model)
    (model / "gone.pt").symlink_to("absent")
    assert "broken link" in refusal(model)
    (model / "loop").symlink_to(tmp_path)
    assert "contains it" in refusal(model)
    for place.uri in ("s3://media", "s3://media/a//b", "s3://media/model.tar.gz"):
        assert "prefix of its own" in refusal(model)


def test_language_model_takes_only_the_adapters_that_the_engine_loads(place, model, tmp_path):
    (model / INDEX).rename(model / "config.json")
    (model / "flux-2-klein-4b.safetensors").unlink()
    with pytest.raises(OmniError, match="only PEFT directories"):
        place.package(model, "--adapter", write_kohya(tmp_path / "ink.safetensors"))


def test_dry_run_lists_the_files_warns_of_a_missing_shard_and_calls_nothing(place, model):
    (model / f"{WEIGHTS}.index.json").write_text(json.dumps({"weight_map": {"a": "second.safetensors"}}))
    done = place.package(model, "--dry-run")
    assert (WEIGHTS in done.stdout, "lists transformer/second" in done.stderr, place.s3.weather.calls) == (
        True,
        True,
        [],
    )


def test_hub_model_goes_up_in_parts_and_a_rerun_reads_no_weights(place, model, hub, monkeypatch):
    monkeypatch.setattr(prefix, "PART_BYTES", 5 * 2**20)
    write_weights(model, rows=3 * 2**19)
    for name in ("v1", "v2"):
        write_kohya(hub.root / f"me/styles/{name}.safetensors")
    write_adapter(hub.root / "me/ink")
    place.package("flux2-klein", "--adapter", "me/ink", "--adapter", "oil=me/styles/v2.safetensors")
    assert place.called("PUT").count(WEIGHTS) == 2
    contents = place.contents()
    assert contents.keys() == NEEDED | INK | {"adapters/oil/v2.safetensors"}
    assert all(contents[name] == (model / name).read_bytes() for name in NEEDED)
    assert not {"flux-2-klein-4b.safetensors", "v1.safetensors"} & set(hub.downloads)
    hub.downloads.clear()
    place.package(KLEIN)
    assert (hub.downloads, place.called("PUT")) == ([INDEX], [])
    with pytest.raises(OmniError, match="several adapters"):
        place.package(KLEIN, "--adapter", "me/styles")
    write_adapter(hub.root / "me/ink", layer="transformer_blocks.9.attn.to_q")
    with pytest.raises(OmniError, match="another model"):
        place.package(KLEIN, "--adapter", "me/ink")


def test_hubs_refusals_and_damage_are_explained_and_store_nothing_wrong(place, model, hub):
    hub.damaged.add(WEIGHTS)
    with pytest.raises(OmniError, match="damaged"):
        place.package(KLEIN)
    assert place.contents().keys() == NEEDED - {WEIGHTS, INDEX}
    hub.gated.add(KLEIN)
    for arguments, hint in (([KLEIN], "Accept its terms"), (["a/b"], "HF_TOKEN"), ([KLEIN, "--revision=x"], "no such")):
        with pytest.raises(OmniError, match=hint):
            place.package(*arguments)
