import http.client
import json
import string

import pytest
from hypothesis import given
from hypothesis import strategies as st
from starlette.responses import JSONResponse

import omni_sm_serve
from omni_sm_serve.errors import BadRequestError, SettingsError
from omni_sm_serve.protocol.attributes import Attributes, parse_attributes
from tests.support.servers import ATTRIBUTES, error_of

SPEECH = "/v1/audio/speech"
BODY = {"input": "héllo 海 🎉"}
PART = '--b\r\nContent-Disposition: form-data; name="prompt"\r\n'
TEXT = json.dumps(BODY, ensure_ascii=False)


def test_public_names():
    assert {"/v1/videos", "/v1/videos/sync", "/v1/images/edits", "/v1/audio/voices"} == omni_sm_serve.FORM_DATA_ROUTES
    assert isinstance(omni_sm_serve.WS_ALLOWED_PATHS, frozenset)
    assert len(omni_sm_serve.WS_ALLOWED_PATHS) == 6
    assert omni_sm_serve.SageMakerMiddleware.__name__ == "SageMakerMiddleware"


def test_attributes_choose_path_method_and_query(client, engine):
    cases = {
        "route=/v1/audio/speech": ("POST", SPEECH, ""),
        "trace=1;ROUTE=v1/audio/speech/ x=y": ("POST", SPEECH, ""),
        "reroute=/v1/videos, route = /v1/audio/speech": ("POST", SPEECH, ""),
        "route=/v1/videos/abc/content": ("GET", "/v1/videos/abc/content", ""),
        "route=/v1/audio/voices,method=get": ("GET", "/v1/audio/voices", ""),
        "route=/v1/videos?limit=2&order=asc method=GET": ("GET", "/v1/videos", "limit=2&order=asc"),
        "method=DELETE;route=/v1/audio/voices/Zo%C3%AB%20B": ("DELETE", "/v1/audio/voices/Zoë B", ""),
    }
    for header, expected in cases.items():
        assert client.post("/invocations", headers={ATTRIBUTES: header}, json=BODY).status_code == 200
        assert (engine.last.method, engine.last.path, engine.last.query) == expected
        assert bool(engine.last.body) == (engine.last.method == "POST")


@pytest.mark.parametrize(
    "header", ["route=", "route=/a,route=/b", "route:/v1/x", '{"route": "/v1/x"}', "/v1/x", "a" * 1025]
)
def test_bad_attributes_are_refused(header):
    with pytest.raises(BadRequestError):
        parse_attributes(header)


words = st.text(string.ascii_letters + string.digits + "/._-?&", min_size=1, max_size=20)
ours = st.fixed_dictionaries(
    {"route": words}, optional=dict.fromkeys(["method", "adapter", "adapter_scale", "output"], words)
)


@given(ours, st.lists(words.map(lambda word: f"x{word}route=other"), max_size=3), st.data())
def test_attributes_survive_any_order_case_and_separator(pairs, foreign, data):
    items = [f"{data.draw(st.sampled_from([k, k.upper(), k.title()]))}={v}" for k, v in pairs.items()] + foreign
    separators = st.sampled_from([",", ";", " ", ", ", " ; "])
    header = "".join(item + data.draw(separators) for item in data.draw(st.permutations(items)))
    assert parse_attributes(header) == Attributes(**pairs)


@given(st.text("route=, ;\"'/ad", max_size=40))
def test_any_attributes_parse_or_give_a_400(header):
    try:
        route = parse_attributes(header).route
    except BadRequestError:
        return
    assert route is None or (route in header and not set(route) & set(",; "))


def test_without_a_route(start, engine):
    client = start()
    client.invoke(None, {"messages": []})
    assert engine.last.path == "/v1/chat/completions"
    client.invoke(None, content=b"a,b", headers={"Content-Type": "text/csv"})
    assert (engine.last.path, engine.last.body) == ("/invocations", b"a,b")
    engine.reply("/invocations", JSONResponse({"error": {"message": "no attribute"}}, 500))
    assert "route=/v1/images/generations" in error_of(client.invoke(None, {"prompt": "x"}), 400)
    start(OMNI_SM_DEFAULT_ROUTE="v1/audio/speech").invoke(None, {"messages": []})
    assert engine.last.path == SPEECH


def test_default_route_must_be_in_the_table(start):
    with pytest.raises(SettingsError, match="OMNI_SM_DEFAULT_ROUTE"):
        start(OMNI_SM_DEFAULT_ROUTE="/v1/nothing")


def test_only_the_table_passes_however_a_path_is_spelled(client, engine):
    spellings = {
        "/v1/omni/sleep": 403,
        "//v1//omni/sleep/": 403,
        "/v1/videos/../omni/sleep": 403,
        "/v1/videos/%2e%2e/omni/%73leep": 403,
        "/v1/videos/..%2Fomni%2Fsleep": 403,
        "/start_profile": 403,
        "/collective_rpc": 403,
        "/v1/load_lora_adapter": 403,
        "/V1/omni/sleep": 404,
        "/docs": 404,
        "/omni-sm-serve/profile": 404,
    }
    direct = http.client.HTTPConnection(client.base_url.host, client.base_url.port)  # httpx would tidy the path
    for path, status in spellings.items():
        error_of(client.invoke(path, {}), status)
        direct.request("POST", path, "{}")
        response = direct.getresponse()
        assert (response.status, "error" in json.load(response)) == (status, True)
    direct.close()
    error_of(client.invoke("/adapters", {"name": "x", "src": "/x"}), 403)
    assert SPEECH in error_of(client.invoke("/v1/audio/speach", {}), 404)
    assert "POST" in error_of(client.get(SPEECH), 405)
    error_of(client.invoke(SPEECH, {}, attributes="method=PUT"), 400)
    assert engine.seen == []


def test_extra_routes_pass(start, engine):
    client = start(OMNI_SM_EXTRA_ROUTES="/v1/omni/sleep, custom/{id}")
    assert client.invoke("/v1/omni/sleep", {"level": 1}).status_code == 200
    assert client.post("/custom/7", content=b"\x00\x01").status_code == 200
    assert [(seen.path, seen.body) for seen in engine.seen] == [
        ("/v1/omni/sleep", b'{"level":1}'),
        ("/custom/7", b"\x00\x01"),
    ]


def test_json_is_recognised_however_it_is_labelled_and_encoded(client, engine):
    kinds = [
        None,
        "APPLICATION/JSON; Charset=UTF-8",
        "application/octet-stream",
        "text/plain",
        "application/x-www-form-urlencoded",
    ]
    for kind in kinds:
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"):
            client.invoke(
                SPEECH, content=f"\r\n {TEXT}".encode(encoding), headers={"Content-Type": kind} if kind else {}
            )
            assert (engine.seen.pop().fields, engine.seen) == (BODY, [])


@pytest.mark.parametrize(("charset", "word"), [("iso_8859-1", "café"), ("Windows-1251", "кот"), ("Shift_JIS", "猫")])
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("application/json{declared}", '{{"prompt": "{word}"}}'),
        ("application/x-www-form-urlencoded{declared}", "prompt={word}"),
        ("multipart/form-data; boundary=b{declared}", PART + "\r\n{word}\r\n--b--"),
        ("multipart/form-data; boundary=b", PART + "Content-Type: text/plain{declared}\r\n\r\n{word}\r\n--b--"),
    ],
    ids=["json", "urlencoded", "multipart", "one part"],
)
def test_other_charsets_are_read_if_declared_and_never_guessed(client, engine, kind, body, charset, word):
    def send(declared):
        content = body.format(word=word, declared=declared).encode(charset)
        return client.invoke(
            "/v1/videos/sync", content=content, headers={"Content-Type": kind.format(declared=declared)}
        )

    assert "cannot be decoded as UTF-8" in error_of(send(""), 400)
    assert "cannot be decoded as ASCII" in error_of(send("; charset=us-ascii"), 400)
    assert engine.seen == []
    send(f"; charset={charset}")
    assert engine.last.fields["prompt"] == word


@pytest.mark.parametrize(
    ("of_form", "of_part", "word"),
    [
        ("utf-8", "utf-16le", "一只猫"),
        ("utf-8", "utf-16be", "最后"),
        ("utf-8", "iso-2022-jp", "猫"),
        ("ISO-8859-1", "UTF-8", "café"),
        ("utf-16le", None, "一只猫"),
    ],
)
def test_the_nearest_declared_charset_is_used_whatever_the_text_looks_like(client, engine, of_form, of_part, word):
    header = f"Content-Type: text/plain; charset={of_part}\r\n" if of_part else ""
    content = f"{PART}{header}\r\n".encode() + word.encode(of_part or of_form) + b"\r\n--b--"
    kind = f"multipart/form-data; boundary=b; charset={of_form}"
    client.invoke("/v1/videos/sync", content=content, headers={"Content-Type": kind})
    assert engine.last.fields == {"prompt": word}


def test_names_stay_plain_in_a_url_encoded_form_of_utf_16(client, engine):
    kind = "application/x-www-form-urlencoded; charset=utf-16le"
    client.invoke("/v1/videos/sync", content="prompt=c%00a%00t%00", headers={"Content-Type": kind})
    assert engine.last.fields == {"prompt": "cat"}


def test_charset_without_a_codec_does_not_matter_to_ascii(client, engine):
    client.invoke(SPEECH, content='{"input": "hi"}', headers={"Content-Type": "application/json; charset=windows-874"})
    assert engine.last.fields == {"input": "hi"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_form_field_read_from_a_saved_file_is_the_same_text(client, engine, encoding):
    content = f"{PART}\r\n".encode() + "a café".encode(encoding) + b"\r\n--b--"
    client.invoke("/v1/videos/sync", content=content, headers={"Content-Type": "multipart/form-data; boundary=b"})
    assert engine.last.fields["prompt"] == "a café"


def test_bad_bodies_say_what_is_wrong(client, engine):
    def refusal(content, kind="application/json"):
        return error_of(client.invoke(SPEECH, content=content, headers={"Content-Type": kind}), 400)

    assert "line 2, column 15" in refusal('{\n "input": "é" oops}'.encode())
    assert "line 1, column 600011" in refusal(b'{"ref": "' + b"A" * 600_000 + b'"x}')
    assert "line 1" in refusal(b'{"input": "cut')
    assert "object" in refusal(b"[1]")
    assert "UTF-8" in refusal(b'{"input": "\xe9"}')
    assert "UTF-8" in refusal(b'{"input": "\xe9"}', "application/json; charset=zlib")
    assert "text/csv" in refusal(b"a,b", "text/csv")
    assert engine.seen == []


def test_large_inline_media_reaches_a_json_route_unchanged(client, engine):
    body = {"input": 'say "hi" \\', "ref_audio": ["data:audio/wav;base64," + "QUJD" * 300_000, "R" * 700_000], "n": 1.5}
    client.invoke(SPEECH, body)
    assert engine.last.fields == body


@pytest.mark.parametrize("key", ["red cat.png", "a,b;c.png", "x adapter=ink.png", "100%20.png"])
@pytest.mark.parametrize("quote", ["'", '"'])
def test_output_in_quotes_is_taken_whole(key, quote):
    attributes = parse_attributes(f"route=/a, output={quote}s3://b/{key}{quote};method=GET")
    assert attributes == Attributes("/a", "GET", output=f"s3://b/{key}")


@pytest.mark.parametrize("location", ["s3://b/red cat.png", "s3://b/red,cat.png", '"s3://b/red cat.png'])
def test_output_that_would_be_cut_short_is_refused(location):
    with pytest.raises(BadRequestError, match=r"'cat\.png' follows it"):
        parse_attributes(f"output={location},route=/a")
    assert parse_attributes("debug, output=s3://b/red%20cat.png , trace = 1;").output == "s3://b/red%20cat.png"
