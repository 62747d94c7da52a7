"""AWS's HTTP/2 client against `local`: InvokeEndpointWithBidirectionalStream."""

import contextlib
import queue
import threading

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from omni_sm_serve.aws import features
from omni_sm_serve.engine.process import free_port
from tests.support.sagemaker import Duplex, local_sagemaker, skip_without

skip_without(features.BIDIRECTIONAL)
models = pytest.importorskip("aws_sdk_sagemaker_runtime_http2.models")


class Container:
    """Shows single frames, which ASGI hides. It echoes each one, and closes on `close CODE REASON`."""

    def __init__(self):
        self.requests, self.close_codes = [], queue.SimpleQueue()

    def handshake(self, socket, request):
        self.requests.append(request)
        return socket.respond(403, "a secret reason") if request.path == "/refuse" else None

    def talk(self, socket):
        with contextlib.suppress(ConnectionClosed):
            while True:
                frames = list(socket.recv_streaming())
                if frames[0] == "vanish":
                    socket.close_socket()
                elif str(frames[0]).startswith("close "):
                    _, code, reason = frames[0].split(" ", 2)
                    socket.send("last words")
                    socket.close(int(code), reason)
                else:
                    socket.send(frames if len(frames) > 1 else frames[0])
        self.close_codes.put(socket.close_code)


@pytest.fixture
def container():
    fake = Container()
    with serve(fake.talk, "127.0.0.1", 0, process_request=fake.handshake, max_size=None) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        fake.url = f"http://127.0.0.1:{server.socket.getsockname()[1]}"
        yield fake


@pytest.fixture
def aws(container):
    with local_sagemaker(container.url), Duplex() as client:
        yield client


def stream_error(aws, stream):
    with pytest.raises(models.ModelStreamError) as caught:
        aws.receive(stream)
    return caught.value.error_code, caught.value.message


def test_path_and_query_choose_the_socket_and_no_header_of_the_caller_arrives(container, aws):
    aws.open()
    aws.open("v1/realtime", "model=a%2Fb&x=1")
    default, chosen = container.requests
    assert (default.path, chosen.path) == ("/invocations-bidirectional-stream", "/v1/realtime?model=a%2Fb&x=1")
    ours = {name for name in chosen.headers if not name.lower().startswith("sec-websocket")}
    assert {name.lower() for name in ours} == {"host", "upgrade", "connection", "x-amzn-sagemaker-request-id"}


def test_data_type_is_the_frame_type_and_binary_is_the_default(aws):
    stream = aws.open("echo")
    for data, sent, expected in [
        ("海".encode(), "UTF8", "UTF8"),
        (b"\xff" * 2_000_000, "BINARY", "BINARY"),
        (b"{}", None, "BINARY"),
    ]:
        aws.send(stream, data, data_type=sent)
        part = aws.receive(stream)
        assert (part.bytes_, part.data_type, part.completion_state) == (data, expected, "COMPLETE")


def test_partial_parts_are_fragments_of_one_message(aws):
    stream = aws.open("echo")
    aws.send(stream, b"one", data_type="UTF8", completion_state="PARTIAL")
    aws.send(stream, b"two", data_type="UTF8", completion_state="COMPLETE")
    parts = [aws.receive(stream)]
    while parts[-1].completion_state == "PARTIAL":
        parts.append(aws.receive(stream))
    assert [(part.bytes_, part.data_type) for part in parts if part.bytes_] == [(b"one", "UTF8"), (b"two", "UTF8")]


def test_input_that_ends_in_mid_message_is_an_error(aws):
    stream = aws.open("echo")
    aws.send(stream, b"one", completion_state="PARTIAL")
    aws.end_input(stream)
    assert "PARTIAL" in stream_error(aws, stream)[1]


def test_close_code_and_reason_become_a_model_stream_error_after_the_last_data(aws):
    stream = aws.open("echo")
    aws.send(stream, b"close 1008 Not this path.", data_type="UTF8")
    assert aws.receive(stream).bytes_ == b"last words"
    assert stream_error(aws, stream) == ("1008", "Not this path.")


def test_normal_close_is_a_clean_end(aws):
    stream = aws.open("echo")
    aws.send(stream, b"close 1000 done", data_type="UTF8")
    assert aws.receive(stream).bytes_ == b"last words"
    assert aws.receive(stream) is None


def test_dropped_socket_is_an_error(aws):
    stream = aws.open("echo")
    aws.send(stream, b"vanish", data_type="UTF8")
    assert stream_error(aws, stream)[0] == "1006"


def test_end_of_input_closes_the_socket(container, aws):
    stream = aws.open("echo")
    aws.end_input(stream)
    assert aws.receive(stream) is None
    assert container.close_codes.get(timeout=10) == 1000


def test_caller_who_disconnects_frees_the_container(container):
    with local_sagemaker(container.url):
        with Duplex() as aws:
            aws.open("echo")
        assert container.close_codes.get(timeout=10) == 1001


def test_stream_that_ends_while_the_caller_sends_does_not_harm_its_neighbour(aws):
    neighbour = aws.open("echo")
    for _ in range(3):
        stream = aws.open("echo")
        aws.send(stream, b"close 1011 oops", data_type="UTF8")
        for _ in range(50):
            aws.send(stream, b"x" * 20_000)
        assert aws.receive(stream).bytes_ == b"last words"
        assert stream_error(aws, stream) == ("1011", "oops")
    aws.send(neighbour, b"still here")
    assert aws.receive(neighbour).bytes_ == b"still here"


def test_bad_input_is_refused(container, aws):
    for request in ({"path": "/v1/realtime"}, {"path": "a" * 101}, {"query": "empty="}, {"endpoint": "a_b"}):
        with pytest.raises(models.InputValidationError):
            aws.open(**request)
    assert not container.requests
    stream = aws.open("echo")
    aws.send(stream, b"{}", data_type="JSON")
    assert "DataType" in stream_error(aws, stream)[1]


def test_refused_handshake_loses_its_body(aws):
    with pytest.raises(models.ModelError) as caught:
        aws.open("refuse")
    assert caught.value.original_status_code == 403
    assert "secret" not in repr(caught.value)


def test_absent_container_is_a_model_error():
    url = f"http://127.0.0.1:{free_port()}"
    with local_sagemaker(url), Duplex() as aws, pytest.raises(models.ModelError, match=url):
        aws.open("echo")


def test_stream_has_a_time_limit(container):
    with local_sagemaker(container.url, bidi_timeout=0.05), Duplex() as aws:
        assert stream_error(aws, aws.open("echo"))[0] == "ModelInvocationTimeExceeded"


def test_plain_port_points_to_the_other_one(container):
    with local_sagemaker(container.url) as variables:
        url = f"{variables['AWS_ENDPOINT_URL_SAGEMAKER_RUNTIME']}/endpoints/e/invocations-bidirectional-stream"
        assert "https port" in httpx.post(url, trust_env=False).json()["Message"]
