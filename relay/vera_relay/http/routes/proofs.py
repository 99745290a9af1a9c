"""The routes under `/checkpoint` and `/proof`."""

from aiohttp import web

from vera.wire.signed_notes import encode_base64
from vera_relay.errors import RequestError
from vera_relay.http import query
from vera_relay.http.authentication import Authenticator
from vera_relay.http.responses import TEXT_MEDIA_TYPE, build_json_response, build_response
from vera_relay.services import RelayServices


class ProofRoutes:
    def __init__(self, services: RelayServices, authenticator: Authenticator) -> None:
        self._log = services.storage.log.local
        self._checkpoint_signer = services.checkpoint_signer
        self._cosigner = services.cosigner
        self._authenticator = authenticator

    async def get_checkpoint(self, request: web.BaseRequest) -> web.Response:
        return build_response(self._cosigner.format_latest_note().encode(), TEXT_MEDIA_TYPE)

    async def get_witnessed_checkpoints(self, request: web.BaseRequest) -> web.Response:
        notes = self._cosigner.format_witnessed_notes()
        return build_json_response({"ok": True, "checkpoints": notes})

    async def get_consistency_proof(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_reader(request)
        size = self._parse_tree_size(request)
        old_size = query.parse_integer(request, "old", 0)
        if old_size > size:
            raise RequestError(400, "bad_query", f"`old` is {old_size}, but `size` is {size}")
        proof = self._checkpoint_signer.build_consistency_proof(old_size, size)
        hashes = [encode_base64(node_hash) for node_hash in proof]
        return build_json_response({"ok": True, "old": old_size, "size": size, "hashes": hashes})

    async def get_inclusion_proof(self, request: web.BaseRequest) -> web.Response:
        self._authenticator.authorize_reader(request)
        size = self._parse_tree_size(request)
        message_id = request.query.get("id", "")
        if query.is_message_id(message_id):
            index = self._log.find_position(message_id)
        else:
            index = query.parse_integer(request, "index", size)
        if index is None or index >= size:
            detail = f"`index` or `id` must identify one of the first {size} lines"
            raise RequestError(404, "not_in_log", detail)
        proof = self._checkpoint_signer.build_inclusion_proof(index, size)
        return build_json_response(
            {
                "ok": True,
                "index": index,
                "size": size,
                "leaf": encode_base64(proof.leaf_hash),
                "hashes": [encode_base64(node_hash) for node_hash in proof.hashes],
            }
        )

    def _parse_tree_size(self, request: web.BaseRequest) -> int:
        size = query.parse_integer(request, "size", self._log.size)
        if size > self._log.size:
            detail = f"`size` is {size}, but the log has only {self._log.size} lines"
            raise RequestError(400, "bad_query", detail)
        return size
