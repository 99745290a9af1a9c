"""Envelope senders that the tests control, and plain HTTP requests to a relay."""

import http.client
import io
import json
from hashlib import sha256
from urllib.parse import urlsplit

from vera.system.clock import get_time_ms
from vera.wire import keys, proof_of_work
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import Draft, parse_envelope, sign_draft


class Sender:
    """Signs a chain of envelopes with a key that is derived from `name`."""

    def __init__(self, name="sender"):
        self.signer = keys.Signer(sha256(name.encode()).digest())
        self.key = self.signer.key
        self.seq = 0
        self.link = None

    def sign_message(self, body="hello", topic=None, type="announce", ts=None, **draft_fields):
        timestamp_ms = get_time_ms() if ts is None else ts
        draft = Draft(type, topic, body, **draft_fields)
        envelope = sign_draft(draft, self.signer, self.seq + 1, self.link, timestamp_ms)
        return self.continue_from(envelope)

    def sign_messages(self, count, **options):
        return [self.sign_message(f"message {self.seq + 1}", **options) for _ in range(count)]

    def continue_from(self, envelope):
        """Make `envelope` the predecessor of the next message. None restarts the chain."""
        self.seq = envelope.seq if envelope else 0
        self.link = envelope.link if envelope else None
        return envelope

    def sign_raw_fields(self, **overrides):
        """Return the line of a signed and stamped envelope. `overrides` are not validated."""
        fields = {
            "v": 1,
            "from": self.key,
            "seq": 1,
            "ts": get_time_ms(),
            "type": "announce",
            "topic": None,
            "body": None,
            "refs": [],
            **overrides,
        }
        signed_bytes = encode_canonical(fields)
        fields["pow"] = proof_of_work.compute_stamp(signed_bytes)
        fields["sig"] = keys.encode_base64url(self.signer.sign(signed_bytes))
        return encode_canonical(fields)


def forge_envelope(envelope, **changes):
    """Apply `changes` to `envelope` and recompute its stamp, but not its signature."""
    fields = envelope.fields | changes
    signed_fields = {name: value for name, value in fields.items() if name not in ("pow", "sig")}
    fields["pow"] = proof_of_work.compute_stamp(encode_canonical(signed_fields))
    return parse_envelope(encode_canonical(fields))


def encode_ndjson(envelopes):
    """Join `envelopes`, each of which is an `Envelope` or a line in bytes."""
    lines = (getattr(envelope, "line", envelope) for envelope in envelopes)
    return b"".join(line + b"\n" for line in lines)


def import_envelopes(node, envelopes):
    return node.import_from(io.BytesIO(encode_ndjson(envelopes)))


def list_problem_kinds(problems):
    return [(problem.kind, problem.line) for problem in problems.sort_by_line()]


def list_bodies(inbox):
    return [message.untrusted_body for message in inbox.messages]


class HttpResponse:
    def __init__(self, response):
        self.status = response.status
        self.headers = response.headers
        self.body = response.read()

    @property
    def json(self):
        return json.loads(self.body)


def send_request(relay, path, body=None, headers=None):
    """Send a POST request if there is a `body`, and otherwise a GET request."""
    method = "GET" if body is None else "POST"
    connection = http.client.HTTPConnection(urlsplit(relay.url).netloc, timeout=30)
    try:
        connection.request(method, path, body, headers or {})
        return HttpResponse(connection.getresponse())
    finally:
        connection.close()


def upload_envelopes(relay, envelopes):
    """Return the relay's rejection reason for each of `envelopes`, or None if it was accepted."""
    response = send_request(relay, "/log", encode_ndjson(envelopes))
    assert response.status == 200, response.body
    return [result.get("reason") for result in response.json["results"]]
