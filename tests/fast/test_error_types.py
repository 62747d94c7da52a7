"""Each status has one `type`, whoever made the error and however it leaves."""

import json

import pytest
from starlette.responses import JSONResponse, StreamingResponse

from omni_sm_serve.protocol.error_shape import error_type
from tests.support.fake_engine import AUTOREGRESSIVE
from tests.support.servers import closing_of

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello."}]}


@pytest.mark.parametrize(
    ("status", "name"),
    [
        (400, "BadRequestError"),
        (404, "NotFoundError"),
        (413, "RequestEntityTooLargeError"),
        (422, "UnprocessableEntityError"),
        (429, "TooManyRequestsError"),
        (500, "InternalServerError"),
        (503, "ServiceUnavailableError"),
        (599, "ServerError"),
    ],
)
def test_type_is_the_name_of_the_status(status, name):
    assert error_type(status) == name


@pytest.mark.parametrize("theirs", ["Bad Request", "invalid_request_error", None])
def test_engines_type_is_replaced_in_a_reply_a_record_and_an_event(start, engine, theirs):
    engine.profile, error = AUTOREGRESSIVE, {"message": "No.", "type": theirs, "param": "n", "code": 400}
    client, ours = start(), error | {"type": "BadRequestError"}
    engine.reply(CHAT, JSONResponse({"error": error}, 400))
    assert client.invoke(CHAT, HELLO).json()["error"] == ours
    assert client.invoke(None, HELLO, headers={"Content-Type": "application/jsonlines"}).json()["error"] == ours
    events = ['data: {"choices": [{}]}', f"data: {json.dumps({'error': error | {'more': 1}})}", "data: [DONE]", ""]
    engine.reply(CHAT, StreamingResponse(["\n\n".join(events)], media_type="text/event-stream"))
    first, failure, *rest = client.invoke(CHAT, HELLO | {"stream": True}).text.split("\n\n")
    assert json.loads(failure.removeprefix("data: ")) == {"error": ours | {"more": 1}}
    assert [first, *rest] == [events[0], *events[2:]]


def test_sockets_refusal_has_the_error_of_a_reply(client):
    with client.socket("/v1/realtime") as websocket:
        websocket.send('{"broken')
        (frame,), *_ = closing_of(websocket)
    event = json.loads(frame)
    assert (event["type"], event["code"]) == ("error", 400)
    assert event["error"] == {"message": event["message"], "type": "BadRequestError", "param": None, "code": 400}
