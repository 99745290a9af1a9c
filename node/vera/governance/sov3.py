"""Fetches a proposal's votes from an SOV3 server."""

import os
from contextlib import closing

from vera import meok
from vera.errors import InputError, Invalid, Misconduct
from vera.sync.client.transport import Transport
from vera.system.clock import get_time_ms
from vera.wire import keys
from vera.wire.canonical import Json, encode_canonical, parse_json
from vera.wire.strict_json import validate_json
from vera.wire.url import normalize_relay_url

_SEED_BYTES = 32


def load_configured_issuer() -> keys.Signer | None:
    path = os.environ.get("MEOK_BFT_KEY_FILE")
    if not path:
        return None
    with open(path, "rb") as file:
        seed = file.read(_SEED_BYTES + 1)
    if len(seed) != _SEED_BYTES:
        raise InputError(f"{path}, named by MEOK_BFT_KEY_FILE, is not {_SEED_BYTES} raw bytes")
    return keys.Signer(seed)


def collect_votes(url: str, proposal_id: str, signer: keys.Signer) -> dict[str, Json]:
    """Fetch the votes. If they pass, the result has a MEOK attestation signed by `signer`."""
    arguments = {"proposal_id": validate_json(proposal_id, "the proposal's id")}
    call = {"name": "get_proposal_votes", "arguments": arguments}
    request = encode_canonical({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": call})
    with closing(Transport(normalize_relay_url(url))) as transport:
        response = transport.send_request("/mcp", request, {"Content-Type": "application/json"})
    try:
        if response.status != 200:
            raise Invalid("bad_reply", response.format_summary())
        votes = meok.parse_votes(parse_json(response.body))
    except Invalid as error:
        raise Misconduct(
            f"{transport.url} gave no votes: {error.message}", kind="bad_reply"
        ) from None
    attestation = meok.seal_votes(proposal_id, votes, signer, get_time_ms())
    return {
        "proposal_id": proposal_id,
        "votes": votes,
        "bft_passed": attestation["bft_passed"],
        "attestation": attestation if attestation["bft_passed"] else None,
        "assurance": "issuer_only",
    }
