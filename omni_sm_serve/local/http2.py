"""Two changes to the HTTP/2 of Hypercorn 0.18, for which it has no settings."""

import hypercorn.protocol
from h2.events import DataReceived, Event
from h2.settings import SettingCodes
from hypercorn.protocol.h2 import H2Protocol

_WINDOW_BYTES = 16 * 1024**2


class _Protocol(H2Protocol):
    async def initiate(self, headers: list[tuple[bytes, bytes]] | None = None, settings: bytes | None = None) -> None:
        """With the default window of 64 KB, AWS's client sends only about 1 MB a second."""
        await super().initiate(headers, settings)
        self.connection.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: _WINDOW_BYTES})
        self.connection.increment_flow_control_window(_WINDOW_BYTES)
        await self._flush()

    async def _handle_events(self, events: list[Event]) -> None:
        """Hypercorn drops the whole connection when data arrives for a stream that it has answered.

        That is routine here: a caller is often still sending when the container closes its socket.
        """
        for event in events:  # one at a time, as a stream can end while an earlier event is handled
            if isinstance(event, DataReceived) and event.stream_id not in self.streams:
                self.connection.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            else:
                await super()._handle_events([event])
        await self._flush()


def patch_hypercorn() -> None:
    vars(hypercorn.protocol)["H2Protocol"] = _Protocol
