"""The playground in headless Chromium, through the proxy and the local SageMaker. --screenshots DIR keeps pictures."""

import contextlib
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from omni_sm_serve.aws import Client
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from tests.support.media import b64, frames_of, png, sound_of, wav
from tests.support.sagemaker import local_sagemaker

pytestmark = pytest.mark.tier("ci")

HOSTILE = '<img src=x onerror="document.title=1"> """ \\n grün 🙂'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture
def playground(served, request):
    """`playground(model)` gives its page. A script error, or anything that its policy blocks, fails the test."""
    chromium = shutil.which("chromium")
    assert chromium, "These tests need Debian's chromium on the PATH."
    problems = []
    with contextlib.ExitStack() as stack:

        def playground(model):
            stack.enter_context(local_sagemaker(served(model).url))
            proxy = Proxy(Client(f"my-{model}"), Upstream(f"my-{model}"), "a&key")
            url = proxy.playground_at(stack.enter_context(serving(proxy, 0)))
            browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=chromium, args=QUIET)
            page = browser.new_page(viewport={"width": 1180, "height": 700})
            page.set_default_timeout(120_000)
            expect.set_options(timeout=60_000)
            page.on("pageerror", problems.append)
            page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
            page.goto(url)
            page.locator("#generate").wait_for()
            if folder := request.config.getoption("--screenshots"):
                stack.callback(page.screenshot, path=Path(folder, f"{request.node.name}.png"), full_page=True)
            return page

        yield playground
    assert problems == []


def fill(page, **values):
    for label, value in values.items():
        page.get_by_label(label.replace("_", " "), exact=True).fill(str(value))


def attach(page, label, name, kind, data):
    page.get_by_label(label).set_input_files({"name": name, "mimeType": kind, "buffer": data})


def generate(page):
    """Returns the files that the page offers to save."""
    page.get_by_role("button", name="Generate").click()
    expect(page.locator("#generate")).to_be_enabled()
    assert page.locator("#error").is_hidden(), page.locator("#error").inner_text()
    return saved(page)


def saved(page):
    files = []
    for link in page.get_by_role("link", name="Save").all():
        with page.expect_download() as download:
            link.click()
        files.append(download.value.path().read_bytes())
    return files


def run_its_code(page, folder):
    code = page.locator("#code pre").text_content()
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)


@pytest.mark.newest
def test_image_with_adapters_beside_the_base_model(playground, served, tmp_path):
    page = playground("image")
    assert page.locator("nav button").all_inner_texts() == ["Image"]
    fill(page, Prompt="a lighthouse at dusk", Size="128x128", Steps=2, Scale_of_ink=0.7)
    page.get_by_label("Compare with the base model").check()
    adapted, base = generate(page)
    seed = re.fullmatch(r"ink at 0.7 · seed (\d+) · [\d.]+ s", page.locator("figcaption").first.inner_text())[1]
    body = {"prompt": "a lighthouse at dusk", "size": "128x128", "num_inference_steps": 2, "seed": int(seed)}
    assert served("image").invoke("/v1/images/generations", body).json()["data"][0]["b64_json"] == b64(base)
    assert page.locator("img").first.evaluate("image => image.naturalWidth") == 128
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.png").read_bytes() == adapted != base


def test_errors_and_ignored_fields_are_shown_and_text_stays_text(playground, tmp_path):
    page = playground("image")
    fill(page, Prompt=HOSTILE, Size="64x64", Steps=1)
    page.route("**/generations", lambda call: call.continue_(post_data=call.request.post_data_json | {"stepz": 1}))
    (image,) = generate(page)
    expect(page.locator("#ignored")).to_have_text("The server ignored: stepz")
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.png").read_bytes() == image
    fill(page, Size="<img src=x>")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("alert")).to_contain_text(re.compile("^400: .*size"))
    assert page.locator("img").count() == 0


@pytest.mark.model("video")
def test_video_shows_its_progress_and_can_be_stopped(playground, served):
    page = playground("video")
    assert (page.locator("nav button").all_inner_texts(), page.locator("[type=file]").count()) == (["Video"], 0)
    fill(page, Prompt="waves", Size="256x256", Frames=81, Steps=200)
    with page.expect_response("**/v1/videos") as created:
        page.get_by_role("button", name="Generate").click()
    expect(page.locator("#state")).to_contain_text(re.compile(r"Generating, \d+%"))
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("alert")).to_have_text("Stopped.")
    assert served("video").get(f"/v1/videos/{created.value.json()['id']}").status_code == 404
    fill(page, Size="96x64", Frames=9, Steps=2)
    assert frames_of(*generate(page)).shape == (9, 64, 96, 3)
    page.wait_for_function("() => document.querySelector('video').videoWidth === 96")


@pytest.mark.model("tts")
def test_speech_offers_the_models_voices_and_no_clip(playground, tmp_path):
    page = playground("tts")
    assert (page.locator("nav button").all_inner_texts(), page.locator("[type=file]").count()) == (["Speech"], 0)
    page.get_by_label("Voice").select_option("ryan")
    fill(page, Text="Hello there.")
    (sound,) = generate(page)
    page.wait_for_function("() => document.querySelector('audio').duration > 0.1")
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.wav").read_bytes() == sound


@pytest.mark.model("tts-base")
def test_speech_is_cloned_from_a_file(playground, tmp_path):
    page, name = playground("tts-base"), 'my "clip".wav'
    fill(page, Text="Hello there.", What_the_clip_says="Hi.")
    attach(page, "Clip to clone", name, "audio/wav", wav(2))
    (sound,) = generate(page)
    assert len(sound_of(sound)[1]) > 2400
    (tmp_path / name).write_bytes(wav(2))
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.wav").read_bytes() == sound


@pytest.mark.model("omni")
def test_chat_takes_a_picture_and_gives_text_and_sound(playground):
    page = playground("omni")
    fill(page, Message=HOSTILE, Most_tokens=6)
    attach(page, "Attachments", "a.png", "image/png", png(56, 56))
    assert len(sound_of(*generate(page))[1]) > 0
    assert page.locator(".text").count() == 1
