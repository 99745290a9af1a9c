"""Builds attachments, and speaks to a relay's attachment routes without the node's client."""

import socket
from hashlib import sha256

from support.peers import send_request
from vera import Level


def compute_sha256(content):
    return sha256(content).hexdigest()


def join_pair(node, relay, reader_relay=None):
    """Return a sender and a reader that allows it."""
    sender, reader = node("sender"), node("reader")
    assert sender.join(relay.url).error is None
    assert reader.join((reader_relay or relay).url).error is None
    reader.allow(sender.key, Level.POSTER)
    return sender, reader


def sign_attachment(sender, content, name="file"):
    """Return an envelope of the `Sender` that names `content`."""
    entry = {"digest": compute_sha256(content), "size": len(content), "name": name}
    return sender.sign_message(attachment_members={"attachments": [entry]})


def upload_blob(relay, envelope, content, headers=None):
    digest = envelope.fields["attachments"][0]["digest"]
    body = envelope.line + b"\n" + content
    return send_request(relay, f"/attachment?digest={digest}", body, headers)


def start_upload(relay, envelope, content):
    """Return a socket on which all but the last byte of an upload has been sent."""
    body = envelope.line + b"\n" + content
    head = f"POST /attachment?digest={compute_sha256(content)} HTTP/1.1\r\n"
    head += f"Host: relay\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", relay.port), timeout=30)
    connection.sendall(head.encode() + body[:-1])
    return connection


def download_blob(relay, message_id, digest):
    return send_request(relay, f"/attachment?message={message_id}&digest={digest}")


def get_total_usage(relay, key):
    return send_request(relay, f"/attachment/quota?sender={key}").json["totalUsage"]


def list_files_containing(directory, content):
    paths = [path for path in directory.rglob("*") if path.is_file()]
    return [path for path in paths if content in path.read_bytes()]
