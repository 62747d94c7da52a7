"""The playground in headless Chromium, through the proxy, in front of the local SageMaker or a container.

--screenshots DIR keeps pictures.
"""

import contextlib
import io
import json
import os
import re
import shutil
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from omni_sm_serve.aws import Client
from omni_sm_serve.proxy.app import Proxy, Upstream
from omni_sm_serve.proxy.server import serving
from tests.support import media
from tests.support.media import b64, frames_of, png, sound_of, wav
from tests.support.playground import (
    attach,
    button,
    copied,
    field,
    fill,
    finished,
    generate,
    refusal,
    reload,
    run_its_code,
    saved,
    shown,
    written,
)
from tests.support.processes import Family
from tests.support.sagemaker import BUCKET, local_s3, local_sagemaker, outcome
from tests.support.servers import wait_until

pytestmark = pytest.mark.tier("ci")
full = pytest.mark.tier("full")

HOSTILE = '<img src=x onerror="document.title=1"> """ \\n {os} grün 🙂'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]
JOB = re.compile(r"/v1/videos/[^/]+$")
LONG_VIDEO = {"Prompt": "waves", "Size": "256x256", "Frames": 81, "Steps": 200}
COUNT_SOUNDS = """() => {
    const start = AudioBufferSourceNode.prototype.start;
    window.samplesPlayed = 0;
    AudioBufferSourceNode.prototype.start = function (when) {
        window.samplesPlayed += this.buffer.length;
        window.speaker = this.context;
        start.call(this, when);
    };
}"""


@pytest.fixture
def playground(served, request):
    """`playground(model)` gives its page. A script error, or anything that its policy blocks, fails the test.

    The proxy calls an endpoint unless `container` is true. Other options are the fields of Upstream.
    """
    chromium = shutil.which("chromium")
    assert chromium, "These tests need Debian's chromium on the PATH."
    problems = []
    with contextlib.ExitStack() as stack:

        def playground(model, container=False, **options):
            stack.enter_context(local_sagemaker(served(model).url))
            target = str(served(model).url) if container else f"my-{model}"
            proxy = Proxy(Client(target, tenant=options.get("tenant")), Upstream(target, **options), "a&key")
            url = proxy.playground_at(stack.enter_context(serving(proxy, 0)))
            browser = stack.enter_context(sync_playwright()).chromium.launch(executable_path=chromium, args=QUIET)
            clipboard = ["clipboard-read", "clipboard-write"]
            page = browser.new_page(viewport={"width": 1180, "height": 700}, permissions=clipboard)
            page.set_default_timeout(120_000)
            expect.set_options(timeout=60_000)
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
            page.goto(url)
            button(page, "Generate").wait_for()
            if folder := request.config.getoption("--screenshots"):
                stack.callback(page.screenshot, path=Path(folder, f"{request.node.name}.png"), full_page=True)
            return page

        yield playground
    assert problems == []


def stopped_renders(client):
    return client.server.log.read_text().count("A render was stopped")


def contrast(locator):
    """Returns WCAG's ratio between an element's text and its background."""
    colours = locator.evaluate("node => ['color', 'backgroundColor'].map(name => getComputedStyle(node)[name])")
    values = np.array([re.findall(r"\d+", colour) for colour in colours], float) / 255
    linear = np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)
    darker, lighter = sorted(linear @ [0.2126, 0.7152, 0.0722])
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.newest
def test_image_with_adapters_beside_the_base_model(playground, served, tmp_path):
    page = playground("image")
    assert page.locator("nav button").all_inner_texts() == ["Image"]
    fill(page, Prompt="a lighthouse at dusk", Size="128x128", Steps=2, Scale_of_ink=0.7, Scale_of_oil="")
    page.get_by_label("Compare with the base model").check()
    adapted, base = generate(page)
    caption = re.compile(r"ink at 0.7 · 128x128 · 2 steps · seed (\d+) · took [\d.]+ s")
    expect(page.locator("figcaption").first).to_have_text(caption)
    seed = caption.fullmatch(page.locator("figcaption").first.inner_text())[1]
    body = {"prompt": "a lighthouse at dusk", "size": "128x128", "num_inference_steps": 2, "seed": int(seed)}
    assert served("image").invoke("/v1/images/generations", body).json()["data"][0]["b64_json"] == b64(base)
    assert os.environ["AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME"] in shown(page, "pre").text_content()
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.png").read_bytes() == adapted != base
    reload(page)
    assert (generate(page) != [adapted, base], len(saved(page))) == (True, 2)
    expect(page.locator("figcaption").first).to_have_text(caption)


def test_text_stays_text_and_a_refusal_or_a_reload_loses_nothing(playground, tmp_path):
    page = playground("image", container=True)
    fill(page, Prompt=HOSTILE, Size="64x64", Steps=1)
    page.route("**/generations", lambda call: call.continue_(post_data=call.request.post_data_json | {"stepz": 1}))
    (image,) = generate(page)
    expect(shown(page, ".note")).to_have_text("The server ignored: stepz")
    run_its_code(page, tmp_path)
    assert (tmp_path / "output.png").read_bytes() == image
    fill(page, Size="<img src=x>")
    assert re.match("400: .*size", refusal(page))
    assert (page.locator("img").count(), saved(page)) == (1, [image])
    reload(page)
    assert (field(page, "Prompt").input_value(), field(page, "Size").input_value()) == (HOSTILE, "<img src=x>")
    assert (page.locator("img").count(), saved(page)) == (1, [image])


def test_on_a_phone_the_outcome_comes_into_view_and_the_focus_stays(playground):
    page = playground("image")
    page.set_viewport_size({"width": 360, "height": 560})
    fill(page, Prompt="a fox", Size="64x64", Steps=1)
    button(page, "Generate").press("Enter")
    expect(page.locator("img")).to_be_in_viewport(ratio=0.99)
    expect(button(page, "Generate")).to_be_focused()
    fill(page, Size="wide")
    field(page, "Size").press("Enter")
    expect(page.get_by_role("alert")).to_be_in_viewport(ratio=0.99)
    expect(field(page, "Size")).to_be_focused()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert contrast(button(page, "Generate")) >= 4.5


def test_stop_ends_a_containers_render(playground, served):
    page, client = playground("image", container=True), served("image")
    before = stopped_renders(client)
    fill(page, Prompt="a fox", Size="512x512", Steps=200)
    button(page, "Generate").click()
    scratch = Family(client.server.process).scratch
    wait_until(lambda: list(scratch.glob("renders-*/*")), 60)
    button(page, "Stop").click()
    expect(shown(page, ".outcome")).to_have_text("Stopped. The server was told to end the work.")
    expect(button(page, "Generate")).to_be_focused()
    assert wait_until(lambda: stopped_renders(client) > before, 60)


@full
def test_stop_says_that_an_endpoints_call_goes_on_and_the_code_names_the_component(playground):
    page = playground("image", component="my-part")
    fill(page, Prompt="a fox", Size="64x64", Steps=1)
    generate(page)
    assert 'InferenceComponentName="my-part",' in copied(page)  # the local SageMaker has no components
    held = []
    page.route("**/generations", lambda call: held.append(call))
    with page.expect_request("**/generations"):
        button(page, "Generate").click()
    button(page, "Stop").click()
    expect(shown(page, ".outcome")).to_contain_text("Stopped waiting. SageMaker cannot withdraw a call")


@full
@pytest.mark.parametrize("s3_input", [None, f"s3://{BUCKET}/in/"], ids=["inline", "uploaded"])
def test_async_endpoint_gives_the_image_and_code_that_queues_it(playground, tmp_path, s3_input):
    with local_s3() as s3:
        page = playground("image", is_async=True, s3_input=s3_input)
        fill(page, Prompt="a fox", Size="64x64", Steps=1)
        (image,) = generate(page)
        _, found = outcome(s3, {"OutputLocation": run_its_code(page, tmp_path).split()[-1]}, 60)
        assert json.load(found["Body"])["data"][0]["b64_json"] == b64(image)


@pytest.mark.model("klein")
def test_photo_over_the_payload_limit_is_shrunk_and_each_tab_keeps_its_own(playground, tmp_path):
    page = playground("klein")
    exif = Image.Exif()
    exif[0x0112] = 6
    photo = media.saved(Image.open(io.BytesIO(png(400, 300))).resize((4000, 3000)), "JPEG", exif=exif, quality=100)
    assert len(photo) > 5_000_000
    button(page, "Edit").click()
    fill(page, Prompt="at night", Size="70x100", Steps=1)
    attach(page, "Image to edit", written(tmp_path / "photo.jpg", photo))
    (image,) = generate(page)
    shrunk = re.compile(r"photo.jpg was shrunk from [\d.]+ MB to [\d.]+ MB at 2304x3072, so that .* 6.3 MB")
    expect(shown(page, ".note")).to_have_text([shrunk, "You asked for 70x100, and the model made 64x96."])
    run_its_code(page, tmp_path)
    assert Image.open(tmp_path / "output.png").size == (64, 96)
    button(page, "Image").click()
    assert (saved(page), page.locator("pre:visible").count(), field(page, "Prompt").input_value()) == ([], 0, "")
    button(page, "Edit").click()
    reload(page)
    assert (saved(page), field(page, "Image to edit").evaluate("input => input.files[0].size")) == ([image], len(photo))
    attach(page, "Image to edit", written(tmp_path / "photo.heic", bytes(5_000_000)))
    assert re.match(
        r"The request comes to 6.7 MB, .* takes 6.3 MB. Choose a smaller file than photo.heic", refusal(page)
    )


@full
@pytest.mark.model("klein")
def test_shrinking_keeps_transparency_and_leaves_a_small_mask(playground, tmp_path):
    page, mask = playground("klein"), media.saved(Image.new("L", (1600, 1600), 255))
    cut_out = Image.open(io.BytesIO(png(1600, 1600))).convert("RGBA")
    cut_out.paste((0, 0, 0, 0), (0, 0, 200, 200))
    button(page, "Edit").click()
    fill(page, Prompt="at night", Size="64x64", Steps=1)
    attach(page, "Image to edit", written(tmp_path / "cut.png", media.saved(cut_out)))
    attach(page, "Mask", written(tmp_path / "mask.png", mask))
    with page.expect_request("**/edits") as asked:
        generate(page)
    sent = asked.value.post_data_json
    assert sent["mask_image"] == media.data_url(mask)
    assert media.pixels(sent["image"])[[0, -1], 0, 3].tolist() == [0, 255]
    run_its_code(page, tmp_path)
    assert Image.open(tmp_path / "output.png").size == (64, 64)


@full
@pytest.mark.model("klein")
def test_shrinking_leaves_a_white_mask_with_a_hole_and_the_code_keeps_a_photos_colours(playground, tmp_path):
    page, mask = playground("klein"), Image.new("RGBA", (200, 200), "white")
    mask.paste((255, 255, 255, 0), (0, 0, 100, 200))
    button(page, "Edit").click()
    fill(page, Prompt="at night", Size="64x64", Steps=1)
    attach(page, "Image to edit", written(tmp_path / "photo.png", png(1600, 1600)))
    attach(page, "Mask", written(tmp_path / "mask.png", file := media.saved(mask, compress_level=0)))
    with page.expect_request("**/edits") as asked:
        generate(page)
    assert asked.value.post_data_json["mask_image"] == media.data_url(file)
    assert "icc_profile=" in copied(page)
    run_its_code(page, tmp_path)


@pytest.mark.model("video")
def test_video_outlives_a_reload_a_dropped_poll_and_429s(playground, tmp_path):
    page = playground("video")
    assert (page.locator("nav button").all_inner_texts(), page.locator("[type=file]").count()) == (["Video"], 0)
    fill(page, Prompt="waves", Size="96x64", Frames=10, Steps=2)
    created = []
    page.on("request", lambda call: call.method == "POST" and created.append(call))
    page.route(JOB, lambda call: call.abort())
    button(page, "Generate").click()
    expect(shown(page, ".state")).to_have_text("No answer. Asking again")
    page.unroute(JOB)
    for address in (JOB, "**/content"):
        page.route(address, lambda call: call.fulfill(status=429), times=1)
    reload(page)
    (video,) = finished(page)
    assert (frames_of(video).shape, len(created)) == ((9, 64, 96, 3), 1)
    expect(page.locator("figcaption")).to_have_text(re.compile(r"96x64 · 9 frames · [\d.]+ s long · .*seed \d+ · took"))
    expect(shown(page, ".note")).to_have_text("You asked for 10 frames, and the model made 9.")
    reload(page)
    assert saved(page) == [video]
    page.wait_for_function("() => document.querySelector('video').videoWidth === 96")
    run_its_code(page, tmp_path)
    assert np.array_equal(frames_of((tmp_path / "output.mp4").read_bytes()), frames_of(video))


@pytest.mark.model("video")
def test_video_shows_its_progress_and_stops_while_a_poll_hangs(playground, served):
    page, before = playground("video"), stopped_renders(served("video"))
    fill(page, **LONG_VIDEO)
    with page.expect_response("**/v1/videos") as created:
        button(page, "Generate").click()
    expect(shown(page, ".state")).to_contain_text(re.compile(r"Generating, \d+%"))
    with page.expect_request(JOB):
        page.route(JOB, lambda call: call.request.method == "GET" or call.continue_())
    button(page, "Stop").click()
    expect(shown(page, ".outcome")).to_have_text("Stopped. The job is deleted.")
    assert served("video").get(f"/v1/videos/{created.value.json()['id']}").status_code == 404
    assert wait_until(lambda: stopped_renders(served("video")) > before, 60)


@full
@pytest.mark.model("video")
def test_job_that_cannot_be_stopped_is_gone_or_fails_says_so(playground, served, tmp_path):
    page = playground("video", container=True, tenant="acme")
    fill(page, **LONG_VIDEO)
    with page.expect_response("**/v1/videos") as created:
        button(page, "Generate").click()
    page.route(JOB, lambda call: call.abort() if call.request.method == "DELETE" else call.continue_())
    button(page, "Stop").click()
    expect(page.get_by_role("alert")).to_contain_text("The job could not be stopped, and goes on.")
    expect(shown(page, ".state")).to_contain_text(re.compile(r"Generating, \d+%"))
    assert served("video").delete(f"/v1/videos/{created.value.json()['id']}?tenant=acme").status_code == 200
    expect(page.get_by_role("alert")).to_contain_text("The server no longer has this job.")
    reload(page)
    assert finished(page) == []
    fill(page, Size="64x64", Frames=5, Steps=1)
    page.route(JOB, lambda call: call.fulfill(json={"status": "failed", "error": {"message": "No memory."}}), times=1)
    assert refusal(page) == "The job failed. No memory."
    (video,) = generate(page)
    run_its_code(page, tmp_path)
    assert np.array_equal(frames_of((tmp_path / "output.mp4").read_bytes()), frames_of(video))


@pytest.mark.model("tts")
def test_speech_plays_as_it_arrives_in_the_models_voices(playground, tmp_path):
    page = playground("tts")
    assert (page.locator("nav button").all_inner_texts(), page.locator("[type=file]:visible").count()) == (
        ["Speech"],
        0,
    )
    page.evaluate(COUNT_SOUNDS)
    page.get_by_role("combobox").select_option("ryan")
    fill(page, Text="Hello there.", Seed=7, Most_tokens=5)
    (sound,) = generate(page)
    assert page.evaluate("samplesPlayed") == len(sound_of(sound)[1]) > 0
    expect(page.locator("figcaption")).to_have_text(
        re.compile(r"s long · seed \d+ · first sound after [\d.]+ s · took")
    )
    expect(shown(page, ".note")).to_have_text("It was cut short at the limit on tokens.")
    run_its_code(page, tmp_path)
    assert len(sound_of((tmp_path / "output.wav").read_bytes())[1]) == len(sound_of(sound)[1])
    fill(page, Text="This chapter goes on and on. " * 3000, Most_tokens="")
    button(page, "Generate").click()
    expect(shown(page, ".state")).to_contain_text("Playing, first sound after")
    expect(button(page, "Generate")).to_be_disabled()
    assert page.evaluate("samplesPlayed") > len(sound_of(sound)[1])
    button(page, "Stop").click()
    expect(shown(page, ".outcome")).to_have_text("Stopped. The server was told to end the work.")
    page.wait_for_function("() => speaker.state === 'closed'")
    assert saved(page) == [sound]


@full
@pytest.mark.model("tts")
def test_speech_that_breaks_off_is_an_error(playground):
    page = playground("tts")
    fill(page, Text="Hello there.", Seed=7)
    begun = f"data: {json.dumps({'type': 'speech.audio.delta', 'audio': b64(wav(0.1))})}\n\n"
    for ending, words in [("", "before its end"), ('data: {"error": {"message": "<b>No."}}\n\n', "<b>No.")]:
        page.route("**/speech", lambda call, *_, body=begun + ending: call.fulfill(body=body))
        assert words in refusal(page)
        assert saved(page) == []


@full
@pytest.mark.model("speech")
def test_diffusion_models_speech_comes_in_one_part_in_its_own_voice(playground, tmp_path):
    page = playground("speech")
    fill(page, Text="Hello there.", Seed=7)
    (sound,) = generate(page)
    expect(page.locator("figcaption")).to_contain_text("first sound after")
    run_its_code(page, tmp_path)
    assert np.array_equal(sound_of((tmp_path / "output.wav").read_bytes())[1], sound_of(sound)[1])


@pytest.mark.model("tts-base")
def test_clip_is_cloned_with_or_without_its_words_and_can_be_removed(playground, tmp_path):
    page = playground("tts-base", container=True, tenant="cloner", has_api_key=True)
    fill(page, Text="Hello there.", Seed=7)
    page.get_by_label("Stream it").uncheck()
    attach(page, "Clip to clone", written(tmp_path / 'my "clip".wav', wav(2)))
    (timbre,) = generate(page)
    expect(shown(page, ".note")).to_contain_text("Type what the clip says")
    assert '"Bearer " + os.environ["SM_VLLM_API_KEY"]' in shown(page, "pre").text_content()
    run_its_code(page, tmp_path, SM_VLLM_API_KEY="any")
    assert (tmp_path / "output.wav").read_bytes() == timbre
    fill(page, What_the_clip_says="Hi.")
    (sound,) = generate(page)
    assert (len(sound_of(sound)[1]) > 2400, shown(page, ".note").count()) == (True, 0)
    button(page, "Remove").click()
    assert refusal(page) == "Choose a clip to clone."


@pytest.mark.model("cosyvoice3")
def test_model_that_needs_a_clips_words_offers_no_default_voice_and_asks_for_them(playground, tmp_path):
    page = playground("cosyvoice3")
    fill(page, Text="Hello there.")
    expect(page.get_by_role("option")).to_have_text(["Clone a clip…"])
    attach(page, "Clip to clone", written(tmp_path / "clip.wav", wav(2)))
    assert refusal(page) == "Type what the clip says. This model needs that."
    fill(page, What_the_clip_says="A steady hum.")
    assert len(sound_of(*generate(page))[1]) > 0


@pytest.mark.model("tts-base")
@pytest.mark.parametrize("tenant", ["speaker", pytest.param(None, marks=full)])
def test_voice_is_saved_used_replaced_and_deleted(playground, tmp_path, tenant):
    page, name = playground("tts-base", tenant=tenant), "Zoë <i>#1?"
    voices, message = page.get_by_role("combobox"), shown(page, "form [role=status]")
    page.on("dialog", lambda dialog: dialog.accept())

    def save(clip):
        voices.select_option(label="Clone a clip…")
        attach(page, "Clip to clone", written(tmp_path / "clip.wav", clip))
        button(page, "Save the voice").click()

    voices.select_option(label="Clone a clip…")
    page.get_by_text("Keep it as a voice").click()
    save(wav(2))
    expect(message).to_have_text("Give the voice a name.")
    fill(page, Text="Hello there.", Seed=7, Name=name, **{"Speaker's consent": "form 17"})
    save(wav(0.5))
    expect(message).to_contain_text("“Clip to clone” is too short")
    for seconds in (2, 3):
        save(wav(seconds))
        expect(voices).to_have_value(name)
        expect(message).to_have_text(f"Saved “{name}”.")
    page.get_by_label("Stream it").uncheck()
    with page.expect_request("**/speech") as asked:
        (sound,) = generate(page)
    assert (asked.value.post_data_json["voice"], "ref_audio" in asked.value.post_data_json) == (name, False)
    run_its_code(page, tmp_path)  # only the tenant has this voice
    assert (tmp_path / "output.wav").read_bytes() == sound
    button(page, "Delete").click()
    expect(message).to_have_text(f"Deleted “{name}”.")
    assert name not in voices.inner_text()


@pytest.mark.model("omni")
def test_chat_takes_a_picture_and_a_webm_with_only_sound(playground, tmp_path):
    page = playground("omni")
    fill(page, Message=HOSTILE, Most_tokens=6)
    note = written(tmp_path / "note.webm", media.recording("webm", "libopus"))
    attach(page, "Attachments", [written(tmp_path / "a.png", png(56, 56)), note])
    assert len(sound_of(*generate(page))[1]) > 0
    assert page.locator(".text").count() == 1
    assert '"audio_url": {"url": data_url("note.webm"' in copied(page)
    with av.open(tmp_path / "film.webm", "w") as film:
        stream = film.add_stream("libvpx", 8, width=32, height=32)
        film.mux([*stream.encode(av.VideoFrame(32, 32)), *stream.encode(None)])
    attach(page, "Attachments", tmp_path / "film.webm")
    page.route("**/completions", lambda call: call.abort())
    with page.expect_request("**/completions") as asked:
        assert refusal(page) == "The proxy does not answer. Is it still running?"
    assert asked.value.post_data_json["messages"][0]["content"][0]["type"] == "video_url"
