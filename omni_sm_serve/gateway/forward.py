"""Taking a prepared call to the engine: through the queue, if it renders, and with the caller's disconnect."""

import asyncio
import functools
import time

from starlette.types import Message, Receive, Scope, Send

from omni_sm_serve.errors import CallerLeftError, ConflictError
from omni_sm_serve.gateway.core import Core
from omni_sm_serve.gateway.queue.work import Work
from omni_sm_serve.gateway.replies import Reply
from omni_sm_serve.gateway.request.call import Call
from omni_sm_serve.gateway.request.offload import on_disk
from omni_sm_serve.gateway.transfer import playback

# These describe the body as it came, not as it goes on.
_STALE_HEADERS = (b"content-length", b"transfer-encoding", b"expect", b"accept-encoding")


async def forward(core: Core, call: Call, scope: Scope, receive: Receive, reply: Reply, work: Work) -> None:
    if call.choice and (proof := core.warmup.proof(call.choice.adapter, call.route)):
        with core.backlog.waiting(call.size):
            await work.wait_for(asyncio.shield(proof), receive)
    admission = core.admission if call.route.renders and call.method == "POST" else None
    if admission is None:
        return await _send(core, call, scope, receive, reply, work)
    ticket, turn = admission.arrive(call.batch_key, call.size)
    rendering = None
    if core.selector.profile.kind == "diffusion":  # it has finished when it answers, however slowly the caller reads
        reply.on_stream.append(functools.partial(admission.leave, ticket))
    try:
        if turn:
            try:
                await work.wait_for(turn, receive)
            finally:
                call.queue_seconds = time.monotonic() - ticket.arrived
        core.metrics.queue_wait.observe(call.queue_seconds)
        if call.route.cancels:
            return await _send(core, call, scope, receive, reply, work)
        # The GPU stays busy whatever the caller does, so the slot stays taken until the engine answers.
        # Freeing it sooner would let each of a client's retries join the engine's queue.
        rendering = core.workload.detach(_send(core, call, scope, _never, reply, work))
        await work.wait_for(asyncio.shield(rendering), receive)
    finally:
        if rendering:
            rendering.add_done_callback(lambda _: admission.leave(ticket))
        else:
            admission.leave(ticket)


async def _never() -> Message:
    return await asyncio.Future[Message]()


async def _send(core: Core, call: Call, scope: Scope, receive: Receive, reply: Reply, work: Work) -> None:
    work.check()
    size = call.size
    for name in _STALE_HEADERS:
        call.headers.pop(name, None)
    if size or call.method == "POST":
        call.headers[b"content-length"] = b"%d" % size
    messages, call.body = playback(call.body, size), []

    async def replay() -> Message:
        if body := next(messages, None):
            return body
        message = await receive()  # only the server knows when the caller leaves
        reply.abandon(CallerLeftError())
        return message

    if call.route.renders or call.choice:
        core.metrics.use_adapter(call.choice.adapter.id if call.choice else None)
    work.running, call.sent_at = True, time.monotonic()
    await core.inner.app(call.scope_from(scope), replay, _watching_files(core, call, reply))


def _watching_files(core: Core, call: Call, reply: Reply) -> Send:
    """The plugin refuses files that have changed since their check. The engine's own loader would use them."""
    if call.choice is None or call.choice.by_name or not call.route.renders:
        return reply
    adapter, unguarded = call.choice.adapter, core.selector.profile.lora_way == "engine"

    async def send(message: Message) -> None:
        if message["type"] == "http.response.start" and (unguarded or message["status"] >= 400):
            try:
                await on_disk(adapter.check_unchanged)
            except ConflictError as error:
                await reply.fail(error)
        await reply(message)

    return send
