"""A worker that replies to requests on the topic `sum`.

python examples/worker.py DIRECTORY
vera ask --topic sum --body '{"numbers": [1, 2, 3]}'
"""

import sys

from vera import Node

MAX_MAGNITUDE = 999_999_999


def is_valid_number(value: object) -> bool:
    return type(value) is int and abs(value) <= MAX_MAGNITUDE


def build_reply(untrusted_body: object) -> dict[str, object]:
    """Validate a request, which can be any JSON value, and return the body of the reply."""
    numbers = untrusted_body.get("numbers") if isinstance(untrusted_body, dict) else None
    if isinstance(numbers, list) and all(is_valid_number(number) for number in numbers):
        return {"sum": sum(numbers)}
    return {"error": f"'numbers' must be a list of integers within ±{MAX_MAGNITUDE}"}


def main(node_directory: str) -> None:
    with Node(node_directory) as node:
        node.set_profile("adder", ["sum"])
        for message in node.follow(topic="sum"):
            if message.type == "request":
                reply = build_reply(message.untrusted_body)
                # After a crash before `ack`, the request is redelivered. `idempotency_key`
                # prevents a duplicate reply.
                node.post(reply, reply_to=message.id, idempotency_key=message.id)
            node.ack(message)


if __name__ == "__main__":
    main(sys.argv[1])
