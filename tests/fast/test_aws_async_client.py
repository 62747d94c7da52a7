"""The client for asyncio, to a container and through the local SageMaker, in front of the fake engine."""

import asyncio
import inspect
import json
import threading

import pytest
from starlette.responses import JSONResponse, Response, StreamingResponse

from omni_sm_serve import aws
from omni_sm_serve.aws import features, sdk
from omni_sm_serve.errors import InvocationError
from tests.support.media import wav
from tests.support.sagemaker import skip_without
from tests.support.servers import wait_until

SPEECH, CHAT, SOCKET = "/v1/audio/speech", "/v1/chat/completions", "/v1/video/chat/stream"
HELLO, SOUND = {"messages": []}, wav(0.1)
EVENT = f"data: {json.dumps({'choices': [{'delta': {'content': 'Hi'}}]})}\n\n"

pytestmark = [pytest.mark.usefixtures("s3"), pytest.mark.timeout(60)]


@pytest.fixture
def socket_target(target):
    if "://" not in target:
        skip_without(features.BIDIRECTIONAL)
    return target


@pytest.fixture
def left(engine):
    """The engine streams one event of chat and then nothing. This is set when its caller has left."""
    left = threading.Event()

    async def events():
        try:
            yield EVENT
            await asyncio.Future()
        finally:
            left.set()

    engine.reply(CHAT, StreamingResponse(events(), media_type="text/event-stream"))
    return left


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize(
    ("blocking", "awaitable"),
    [(aws.Client, aws.AsyncClient), (aws.Submission, aws.AsyncSubmission), (aws.Socket, aws.AsyncSocket)],
)
def test_every_public_call_has_the_same_parameters(blocking, awaitable):
    names = [name for name, _ in inspect.getmembers(blocking, inspect.isfunction) if not name.startswith("_")]
    assert names
    for name in names:
        call = getattr(awaitable, name)
        assert inspect.signature(call).parameters == inspect.signature(getattr(blocking, name)).parameters, name
        assert inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(inspect.unwrap(call)), name
    assert inspect.signature(aws.AsyncClient) == inspect.signature(aws.Client)


def test_each_http_mode_gives_the_file_or_the_containers_message(engine, target):
    if "://" not in target:
        skip_without(features.INLINE_ASYNC)

    async def main():
        caller = aws.AsyncClient(target)
        for call in (caller.invoke, caller.invoke_stream, caller.invoke_async):
            engine.reply(SPEECH, Response(SOUND, media_type="audio/wav"))
            assert (await call(SPEECH, {"input": "Hi"})).media == (aws.Media("audio/wav", SOUND),)
            with pytest.raises(InvocationError, match="strict= takes"):
                await call(SPEECH, {"input": "Hi"}, attributes="strict=maybe")
        request = aws.Request(SPEECH, b'{"input": "Hi"}')
        assert [(await call(request)).body for call in (caller.send, caller.send_async)] == [SOUND] * 2
        async with caller.open_stream(request) as stream:
            assert (stream.content_type, b"".join([chunk async for chunk in stream])) == ("audio/wav", SOUND)

    asyncio.run(main())


def test_boto3_is_set_up_once_and_not_on_the_loop(endpoint, monkeypatch):
    session, threads = sdk.open_session(None), []
    monkeypatch.setattr(sdk, "open_session", lambda region: threads.append(threading.current_thread()) or session)

    async def main():
        caller = aws.AsyncClient(endpoint)
        await asyncio.gather(*(caller.invoke("/v1/models") for _ in range(3)))

    asyncio.run(main())
    assert [thread is threading.current_thread() for thread in threads] == [False]


def test_hundreds_of_calls_are_under_way_at_once(engine):
    async def main():
        caller = aws.AsyncClient(engine.url)
        calls = asyncio.gather(*(caller.invoke(CHAT, HELLO) for _ in range(200)))
        await until(lambda: len(engine.seen) == 200)
        engine.gate.set()
        await calls

    engine.gate.clear()
    asyncio.run(main())


def test_text_arrives_on_the_loop_and_cancelling_ends_a_silent_stream(target, left):
    async def main():
        texts = asyncio.Queue()
        call = aws.AsyncClient(target).invoke_stream(
            CHAT, HELLO, on_text=lambda text: texts.put_nowait((text, asyncio.get_running_loop()))
        )
        task = asyncio.create_task(call)
        assert await texts.get() == ("Hi", asyncio.get_running_loop())
        await cancel(task)
        await until(left.is_set)

    asyncio.run(main())


def test_cancelling_closes_an_open_stream(target, left):
    async def read(chunks):
        async with aws.AsyncClient(target).open_stream(aws.Request(CHAT, b'{"stream": true}')) as stream:
            async for chunk in stream:
                chunks.append(chunk)

    async def main():
        task = asyncio.create_task(read(chunks := []))
        await until(lambda: chunks)
        await cancel(task)
        await until(left.is_set)

    asyncio.run(main())


def test_stream_that_opens_after_its_task_was_cancelled_is_closed(engine, endpoint, left):
    async def main():
        task = asyncio.create_task(aws.AsyncClient(endpoint).invoke_stream(CHAT, HELLO))
        await until(lambda: engine.seen)
        await cancel(task)

    engine.gate.clear()
    asyncio.run(main())
    engine.gate.set()
    wait_until(left.is_set)


def test_cancelling_ends_a_realtime_call_to_a_container(engine, client):
    async def wait_for_disconnect(request, seen):
        engine.frames.append((await request.receive())["type"])
        return JSONResponse({})

    async def main():
        task = asyncio.create_task(aws.AsyncClient(client.url).invoke(CHAT, HELLO))
        await until(lambda: engine.seen)
        await cancel(task)
        await until(lambda: engine.frames == ["http.disconnect"])

    engine.handlers[CHAT] = wait_for_disconnect
    asyncio.run(main())


def test_submission_outlives_a_cancelled_wait_whose_polls_end(engine, endpoint, s3, monkeypatch):
    skip_without(features.INLINE_ASYNC)
    ended, result = threading.Event(), aws.runtime.submissions.AsyncRequest.result

    def watched(self, **options):
        try:
            return result(self, **options)
        finally:
            ended.set()

    async def main():
        handle = await aws.AsyncClient(endpoint).submit(SPEECH, {"input": "Hi"})
        assert await handle.status() == "in_progress"
        progress = asyncio.Queue()
        task = asyncio.create_task(handle.result(on_progress=progress.put_nowait))
        assert await progress.get() == f"Waiting for {handle.location}"
        await cancel(task)
        await until(ended.is_set)
        ended.clear()
        s3.weather.clear()
        task = asyncio.create_task(handle.result())
        await until(lambda: s3.weather.calls)
        await cancel(task)
        await until(ended.is_set)
        engine.gate.set()
        resumed = await aws.AsyncClient(endpoint).resume(handle.token)
        assert (resumed.id, (await resumed.result()).media[0].data) == (handle.id, SOUND)

    monkeypatch.setattr(aws.runtime.submissions.AsyncRequest, "result", watched)
    engine.reply(SPEECH, Response(SOUND, media_type="audio/wav"))
    engine.gate.clear()
    asyncio.run(main())


def test_socket_sends_while_it_receives_and_a_cancelled_receive_loses_nothing(engine, socket_target):
    frames = [f'"{index}"' if index % 2 else bytes([index]) for index in range(20)]

    async def main():
        async with aws.AsyncClient(socket_target).connect("/v1/realtime/robot/openpi") as socket:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(socket.receive(), 0.01)
            first = asyncio.create_task(socket.receive())
            await asyncio.gather(*map(socket.send, frames))
            assert [await first, *[await socket.receive() for _ in frames[1:]]] == frames
            last = asyncio.create_task(socket.receive())
            await asyncio.sleep(0)
        assert (await last, await socket.receive(), await socket.send("late")) == (None, None, None)
        await until(lambda: engine.frames[-1][0] == 1000)

    asyncio.run(main())


@pytest.mark.parametrize("mode", ["converse", "connect"])
def test_cancelling_closes_a_silent_socket(engine, socket_target, mode):
    async def stay_silent(websocket):
        while not engine.frames or engine.frames[-1] == "websocket.receive":
            engine.frames.append((await websocket.receive())["type"])

    async def talk(caller):
        if mode == "converse":
            await caller.converse(SOCKET, [{"type": "hello"}])
        async with caller.connect(SOCKET) as socket:
            await socket.send('{"type": "hello"}')
            await socket.receive()

    async def main():
        task = asyncio.create_task(talk(aws.AsyncClient(socket_target)))
        await until(lambda: engine.frames)
        await cancel(task)
        await until(lambda: engine.frames[-1] == "websocket.disconnect")

    engine.handlers[SOCKET] = stay_silent
    asyncio.run(main())
