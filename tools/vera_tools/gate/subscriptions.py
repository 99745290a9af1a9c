"""Subscribes once at the server, and sends each change only to the clients that asked for it."""

import asyncio
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from vera import limits
from vera_tools.gate.jsonrpc import (
    INVALID_PARAMS,
    Message,
    NoResponseError,
    NotSentError,
    RpcError,
    get_object,
    get_result,
)
from vera_tools.gate.revisions import SUBSCRIPTION_KEY
from vera_tools.gate.session import Exchange, Session
from vera_tools.gate.upstream import Upstream

# Each list, with the field of a subscription's filter that asks for its changes.
LIST_FILTERS = {
    "tools": "toolsListChanged",
    "prompts": "promptsListChanged",
    "resources": "resourcesListChanged",
}
# The fields of a filter that name resources and tasks.
RESOURCES = "resourceSubscriptions"
TASKS = "taskIds"

type Topic = tuple[str, str]  # `RESOURCES` and a URI, or `TASKS` and a task's id.

_LISTS: Topic = ("lists", "")
_RELISTEN_SECONDS = 1


@dataclass(eq=False)
class Subscriber:
    """A session of a handshake revision, or one `subscriptions/listen` request."""

    session: Session
    exchange: Exchange | None
    lists: set[str]
    topics: set[Topic] = field(default_factory=set)
    _is_acknowledged: bool = False

    def acknowledge_filter(self, served_filter: Message) -> None:
        """Send the first message of a `subscriptions/listen` stream."""
        self._is_acknowledged = True
        method = "notifications/subscriptions/acknowledged"
        self.send_notification({"method": method, "params": {"notifications": served_filter}})

    def send_notification(self, message: Message) -> None:
        if self.exchange and not self._is_acknowledged:
            return
        params = dict(get_object(message, "params"))
        meta = dict(get_object(params, "_meta"))
        meta.pop(SUBSCRIPTION_KEY, None)
        params.pop("_meta", None)
        if self.exchange:
            meta[SUBSCRIPTION_KEY] = self.exchange.request_id
        if meta:
            params["_meta"] = meta
        notification = {"jsonrpc": "2.0", "method": message["method"]}
        self.session.send_message(
            notification | {"params": params} if params else notification, self.exchange
        )


class Subscriptions:
    def __init__(self, upstream: Upstream) -> None:
        self.subscribers: dict[Hashable, Subscriber] = {}  # By their `Session` or `Exchange`.
        self._upstream = upstream
        self._streams: dict[Topic, asyncio.Task[None]] = {}  # The gate's own `listen` requests.

    def restore_subscriptions(self) -> None:
        """Subscribe on a new connection."""
        self.close()
        server = self._upstream.server
        topics = {topic for item in self.subscribers.values() for topic in item.topics}
        if not server.is_stateless:
            for _, uri in topics:
                self._upstream.start_request("resources/subscribe", {"uri": uri})
            return
        if any(server.has_feature(name, "listChanged") for name in LIST_FILTERS):
            topics.add(_LISTS)
        for topic in topics:
            self._streams[topic] = asyncio.create_task(self._listen(topic, asyncio.Event()))

    async def add_topic(self, subscriber: Subscriber, topic: Topic) -> None:
        if len(subscriber.topics) >= limits.MAX_GATE_SUBSCRIPTIONS:
            message = f"a client can have at most {limits.MAX_GATE_SUBSCRIPTIONS:,} subscriptions"
            raise RpcError(INVALID_PARAMS, message)
        subscriber.topics.add(topic)
        if not self._upstream.server.is_stateless:
            try:
                params = {"uri": topic[1]}
                get_result(await self._upstream.send_request("resources/subscribe", params))
            except RpcError:
                subscriber.topics.discard(topic)
                raise
        elif topic not in self._streams:
            acknowledged = asyncio.Event()
            self._streams[topic] = asyncio.create_task(self._listen(topic, acknowledged))
            await acknowledged.wait()

    def remove_topic(self, subscriber: Subscriber, topic: Topic) -> None:
        if topic not in subscriber.topics:
            return
        subscriber.topics.remove(topic)
        if any(topic in other.topics for other in self.subscribers.values()):
            return
        if stream := self._streams.pop(topic, None):
            stream.cancel()
        else:
            self._upstream.start_request("resources/unsubscribe", {"uri": topic[1]})

    def remove_subscriber(self, key: Hashable) -> None:
        if subscriber := self.subscribers.pop(key, None):
            for topic in list(subscriber.topics):
                self.remove_topic(subscriber, topic)

    def publish_list_change(self, list_name: str) -> None:
        for subscriber in self.subscribers.values():
            if list_name in subscriber.lists:
                subscriber.send_notification({"method": f"notifications/{list_name}/list_changed"})

    def publish_update(self, kind: str, name: str, message: Message) -> None:
        """Send `message` to the subscribers of `name`, or of a resource that contains it."""
        for subscriber in self.subscribers.values():
            if any(
                topic_kind == kind and (name == topic or name.startswith(topic.rstrip("/") + "/"))
                for topic_kind, topic in subscriber.topics
            ):
                subscriber.send_notification(message)

    def close(self) -> None:
        for task in self._streams.values():
            task.cancel()
        self._streams.clear()

    async def _listen(self, topic: Topic, acknowledged: asyncio.Event) -> None:
        """Keep a stream open. `Backend` sets `acknowledged`, which is the request's origin."""
        kind, name = topic
        requested = (
            dict.fromkeys(LIST_FILTERS.values(), True) if topic == _LISTS else {kind: [name]}
        )
        params = {"notifications": requested}
        try:
            while True:
                with suppress(NotSentError, NoResponseError):
                    method = "subscriptions/listen"
                    if "error" in await self._upstream.send_request(method, params, acknowledged):
                        return
                acknowledged.set()
                await asyncio.sleep(_RELISTEN_SECONDS)
        finally:
            acknowledged.set()
