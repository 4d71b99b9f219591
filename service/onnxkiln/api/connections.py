"""Close a connection whose request never arrives. uvicorn times only the pause after an answer.

A route that reads a body times it itself, in `bodies`, so an answer may take any time.
"""

import asyncio

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from onnxkiln.api.problems import problem_response
from onnxkiln_workers.contract.errors import ErrorCode, KilnError
from onnxkiln_workers.contract.settings import variable


class TimedConnection(H11Protocol):
    _read_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._update_timer()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._update_timer()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._update_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def _update_timer(self) -> None:
        """Headers get the time once. The rest of a refused body gets it anew with each piece:
        many clients read the refusal only when they have sent everything."""
        answering = self.cycle is not None and not self.cycle.response_complete
        if answering or self.conn.their_state is h11.SEND_BODY:
            self._stop_timer()
        if not (answering or self._read_timer or self.transport.is_closing()):
            seconds = self.config.app.state.deployment.settings.read_timeout_seconds  # type: ignore[union-attr]
            self._read_timer = self.loop.call_later(seconds, self._give_up, seconds)

    def _stop_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _give_up(self, seconds: float) -> None:
        # A browser opens spare connections, and would take a 408 for the answer to a later request.
        begun = self.conn.their_state is h11.IDLE and self.conn.trailing_data[0]
        if begun and not self.transport.is_closing():
            message = (
                f"The request's headers did not arrive within {seconds:g} s. Send it again, or "
                f"raise {variable('read_timeout_seconds')}."
            )
            error = KilnError(ErrorCode.MALFORMED_REQUEST, message)
            answer = problem_response(error, 408, {"Connection": "close"})
            head = h11.Response(
                status_code=408, headers=answer.raw_headers, reason="Request Timeout"
            )
            for event in (head, h11.Data(bytes(answer.body)), h11.EndOfMessage()):
                self.transport.write(self.conn.send(event) or b"")
        self.transport.close()
