"""Sends key records to relays, which check each against the log and then carry it."""

from vera.errors import InputError, Refused, VeraError
from vera.remedies import Remedy
from vera.sync.client.connection import BorrowedIdentity, Connection
from vera.sync.relay_registry import Relay
from vera.sync.service import SyncService
from vera.wire.canonical import Json
from vera.wire.keys import Signer

_PATH = "/key"
_ENDPOINT_NAME = "key"


def sync_for_key_change(sync_service: SyncService, *, push: bool = True) -> None:
    """Sync every joined relay, and raise unless all succeed and all accept key records."""
    relays = _list_native_relays(sync_service)
    sync_service.sync_relays(push=push).raise_any_error()
    for relay in relays:
        with sync_service.open_connection(relay.url) as connection:
            _check_endpoint(connection)


def register_key_record(sync_service: SyncService, document: Json) -> list[VeraError]:
    """Send the signed key record `document` to every relay, and return their refusals.

    Raises `KeyRecordRefused` if all refuse it. After any other error, a relay may have the record.
    """
    relays = _list_native_relays(sync_service)
    refusals: list[VeraError] = []
    for relay in relays:
        with sync_service.open_connection(relay.url) as connection:
            response = connection.send_post(_PATH, document)
            body = response.parse_json()
            if body.get("reason") == "key_record_refused":
                message = f"{relay.url} refused the key record ({response.format_summary()})"
                refusals.append(KeyRecordRefused(message))
            elif body.get("ok") is not True:
                raise connection.build_response_error(response, "the result of a key record")
    if len(refusals) == len(relays):
        raise refusals[0]
    return refusals


def check_recovery_key(url: str, recovery_signer: Signer) -> None:
    """Raise unless the relay at `url` has `recovery_signer` as a member's recovery key."""
    with Connection(url, BorrowedIdentity(recovery_signer)) as connection:
        _check_endpoint(connection)
        response = connection.send_get(_PATH, signed=True)
        body = response.parse_json()
        if body.get("reason") == "unknown_recovery_key":
            raise Refused(
                f"no member of {connection.url} has this recovery code",
                "check the URL; a code also ends when it is replaced or its key is revoked",
                kind="unknown_recovery_code",
            )
        if body.get("ok") is not True:
            raise connection.build_response_error(response, "the state of a recovery key")


class KeyRecordRefused(Refused):
    kind = "key_record_refused"


def _list_native_relays(sync_service: SyncService) -> list[Relay]:
    relays = [relay for relay in sync_service.relays.list_relays() if relay.native]
    if not relays:
        raise InputError("a key change needs a joined vera relay", Remedy.JOIN_RELAY)
    return relays


def _check_endpoint(connection: Connection) -> None:
    if not connection.fetch_discovery().has_endpoint(_ENDPOINT_NAME):
        message = f"{connection.url} does not support key rotation or recovery"
        raise Refused(message, "ask its operator to upgrade it", kind="relay_too_old")
