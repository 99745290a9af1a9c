"""An in-process relay that signs whichever log a test gives it."""

from support.peers import encode_ndjson
from support.servers import StubServer
from vera.transparency import merkle
from vera.transparency.checkpoint import Checkpoint
from vera.wire import discovery, keys
from vera.wire.envelope import parse_envelope
from vera.wire.signed_notes import encode_base64

_NDJSON_HEADERS = {"Content-Type": "application/x-ndjson"}


class InMemoryTree:
    """The Merkle tree of `lines`. Calling it returns the stored hash with the given index."""

    def __init__(self, lines):
        self.frontier = merkle.Frontier()
        self._hashes = self.frontier.extend(lines)

    def __call__(self, hash_index):
        offset = hash_index * merkle.HASH_BYTES
        return self._hashes[offset : offset + merkle.HASH_BYTES]


class MaliciousRelay(StubServer):
    """Serves `log` correctly until a test changes one of the attributes."""

    def __init__(self, log=()):
        self.signer = keys.Signer()
        self.log = list(log)
        self.transform_page = lambda lines: lines  # Applied after the page's proof is computed.
        self.signs_pages = True
        self.stores_posts = True
        self.serves_proofs = True
        self.witnessed = []
        super().__init__()

    @property
    def checkpoint(self):
        return Checkpoint.sign(self.signer, len(self.log), self._build_tree().frontier.root)

    def respond(self, request):
        if request.route == discovery.PATH:
            fields = {"endpoints": {"messages": "/messages", "log": "/log"}, "peers": []}
            return 200, discovery.sign_discovery(self.signer, fields)
        if request.route == "/checkpoint/witnessed":
            return 200, {"ok": True, "checkpoints": [str(note) for note in self.witnessed]}
        if request.route.startswith("/proof"):
            return self._serve_proof(request.query) if self.serves_proofs else (404, {})
        if request.route == "/chain":
            return self._serve_chain(request.query["sender"], int(request.query["from"]))
        if request.body is not None:
            return self.handle_upload(request.body)
        return self._serve_page(int(request.query["from"]), int(request.query["limit"]))

    def handle_upload(self, body):
        results = []
        for line in body.splitlines():
            envelope = parse_envelope(line)
            stored_ids = [stored.id for stored in self.log]
            if envelope.id in stored_ids:
                position = stored_ids.index(envelope.id)
            else:
                position = len(self.log)
                if self.stores_posts:
                    self.log.append(envelope)
            results.append({"id": envelope.id, "accepted": True, "position": position})
        return 200, {"ok": True, "results": results}

    def _build_tree(self):
        return InMemoryTree(envelope.line for envelope in self.log)

    def _serve_chain(self, sender_key, first_seq):
        envelopes = [
            envelope
            for envelope in self.log
            if envelope.sender == sender_key and envelope.seq >= first_seq
        ]
        return 200, encode_ndjson(envelopes), _NDJSON_HEADERS

    def _serve_page(self, start, limit):
        tree = self._build_tree()
        size = len(self.log)
        end = min(start + limit, size)
        proof = merkle.build_consistency_proof(tree, end, size)
        peaks = merkle.Frontier.from_storage(tree, 0, min(start, size)).peaks
        headers = _NDJSON_HEADERS | {
            "Vera-Proof": encode_base64(b"".join(proof)),
            "Vera-Frontier": encode_base64(b"".join(peaks)),
        }
        if self.signs_pages:
            headers["Vera-Checkpoint"] = encode_base64(str(self.checkpoint).encode())
        lines = [envelope.line for envelope in self.log[start:end]]
        return 200, encode_ndjson(self.transform_page(lines)), headers

    def _serve_proof(self, query):
        size = int(query["size"])
        body = {"ok": True}
        if "old" in query:
            hashes = merkle.build_consistency_proof(self._build_tree(), int(query["old"]), size)
        else:
            stored_ids = [stored.id for stored in self.log]
            index = stored_ids.index(query["id"]) if "id" in query else int(query["index"])
            hashes = merkle.build_inclusion_proof(self._build_tree(), index, size)
            body["leaf"] = encode_base64(merkle.hash_leaf(self.log[index].line))
        body["hashes"] = [encode_base64(node_hash) for node_hash in hashes]
        return 200, body
