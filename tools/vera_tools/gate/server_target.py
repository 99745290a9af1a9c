"""`ServerTarget`: the server behind a gate, which is a command or a URL."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from vera import InputError
from vera.capability.records import describe_server_upstream
from vera.text.escaping import quote_untrusted
from vera.wire.canonical import Json
from vera_tools.gate.remote_server import RemoteServer
lazy from vera_tools.gate.catalog import ToolCatalog
lazy from vera_tools.gate.connection import Connection, MessageHandler
lazy from vera_tools.gate.http_connection import HttpConnection
lazy from vera_tools.gate.jsonrpc import METHOD_NOT_FOUND, Message, NotSentError, RpcError
lazy from vera_tools.gate.process_connection import ProcessConnection
lazy from vera_tools.gate.revisions import ClientProfile
lazy from vera_tools.gate.upstream import Upstream


@dataclass(frozen=True)
class ServerTarget:
    argv: Sequence[str] = ()
    remote: RemoteServer | None = None

    def describe_upstream(self) -> dict[str, Json]:
        if self.remote:
            return self.remote.describe_upstream()
        return describe_server_upstream(self.argv, os.getcwd())

    async def open_connection(self, on_message: MessageHandler) -> Connection:
        if self.remote:
            return await HttpConnection.start(self.remote, on_message)
        return await ProcessConnection.start(self.argv, on_message)

    def build_start_error(self, error: RpcError) -> InputError:
        action = (
            f"use {self.remote.url}" if self.remote else f"start {quote_untrusted(self.argv[0])}"
        )
        is_unavailable = isinstance(error, NotSentError)
        cause = getattr(error, "cause", "") if is_unavailable else quote_untrusted(str(error))
        return InputError(f"cannot {action}: {cause}", kind="bad_upstream")

    async def fetch_tools(self) -> dict[str, Message]:
        """Connect once, and return the well-formed definitions by name."""

        def answer_request(message: Message, origin: object) -> None:
            if "id" not in message:
                return
            reply = {"jsonrpc": "2.0", "id": message["id"], "result": {}}
            if message["method"] != "ping":
                reply = RpcError(METHOD_NOT_FOUND, "Method not found").build_response(message["id"])
            upstream.send_message(reply)

        upstream = Upstream(self.open_connection, answer_request, lambda: None, lambda: None)
        upstream.offer_client(ClientProfile())
        catalog = ToolCatalog(partial(upstream.send_request, "tools/list"), lambda: None)
        try:
            await upstream.wait_until_connected()
            await catalog.refresh(0)
        except RpcError as error:
            raise self.build_start_error(error) from None
        finally:
            await upstream.close()
        return catalog.tools
