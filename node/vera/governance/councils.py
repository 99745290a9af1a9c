"""`CouncilRegistry`: creates, trusts and finds councils."""

from contextlib import suppress
from dataclasses import dataclass

from vera.council.charter import Charter
from vera.council.charter_edits import record_recovery_keys
from vera.council.charter_toml import read_charter_toml
from vera.council.lockout import (
    CriticalCredential,
    find_critical_credentials,
    list_lockout_warnings,
)
from vera.directory.node_directory import NodeDirectory
from vera.errors import InputError, Refused, VeraError
from vera.governance.repository import Council, CouncilRepository
from vera.governance.usability import find_unusable_credentials, is_seat_needed
from vera.remedies import Remedy
from vera.sync.results import Posted
from vera.sync.service import SyncService
from vera.text.escaping import quote_untrusted
from vera.wire import encryption
from vera.wire.canonical import Json
from vera.wire.config_reader import ConfigValue
from vera.wire.multipart import build_part_drafts, encode_with_size_limit
from vera.wire.validators import is_digest

_MIN_ID_PREFIX_CHARS = 4


@dataclass(frozen=True)
class CharterResult:
    charter: Charter
    posted: Posted  # for an amendment, its proposal
    cannot_post: list[str]  # the keys of members whose ballots the relay would refuse

    @property
    def council(self) -> str:
        """The id of a new council."""
        return self.charter.digest

    @property
    def warnings(self) -> list[str]:
        """How the charter could make amendments impossible. An interface must show these."""
        return list_lockout_warnings(self.charter)


@dataclass(frozen=True)
class CouncilSeat:
    council_id: str
    council_name: str
    name: str
    domain: str
    is_needed: bool = False  # whether no amendment could pass after the key's revocation

    def to_json(self) -> dict[str, Json]:
        return {"council": self.council_id, "name": self.name, "domain": self.domain}


def parse_council_id(text: str) -> str:
    council_id = text.strip().lower()
    if not is_digest(council_id):
        hint = "get all 64 hex digits from its creator, over a channel that you trust"
        raise InputError(f"{quote_untrusted(council_id)} is not a council's full id", hint)
    return council_id


class CouncilRegistry:
    def __init__(self, node_directory: NodeDirectory, sync_service: SyncService) -> None:
        self.repository = CouncilRepository(
            node_directory.store,
            node_directory.get_policy,
            node_directory.key,
            node_directory.list_invited_keys,
        )
        self._node_directory = node_directory
        self._sync_service = sync_service

    def create(self, toml: str, source: str = "the charter", *, push: bool = True) -> CharterResult:
        """Publish the charter in `toml`, and trust its council on this node."""
        if push:
            self._sync_service.sync_relays(push=False)  # for the members' names and recovery keys
        charter = self.parse_charter(toml, source)
        drafts = build_part_drafts(charter.document)
        posted = self._sync_service.publish_drafts(drafts, push=push)[-1]
        self.trust(charter.digest)
        cannot_post = self.find_members_unable_to_post(charter, query_relays=push)
        return CharterResult(charter, posted, cannot_post)

    def parse_charter(self, toml: str, source: str, parent: Charter | None = None) -> Charter:
        """Read a charter file. `source` names it in errors."""
        config = ConfigValue.from_toml(toml, source)
        charter = read_charter_toml(config, self.find_charter_key, parent)
        charter = self.record_recovery_keys(charter, parent)
        encode_with_size_limit(charter.document, "the charter")
        return charter

    def record_recovery_keys(self, charter: Charter, parent: Charter | None) -> Charter:
        policy = self._node_directory.get_policy()

        def get_recovery_key(seat: str) -> str | None:
            # A program with this seat's key could register a recovery key to bypass the passkey.
            # So the first one is recorded only by the seat's own proposal, which it must approve.
            is_protected = (
                parent is not None and seat in parent.passkeys and seat not in parent.recovery_keys
            )
            if is_protected and seat != self._node_directory.key:
                return None
            return policy.get_recovery_key(seat)

        return record_recovery_keys(charter, get_recovery_key, parent)

    def list_warnings(self, charter: Charter) -> list[str]:
        """Return `list_lockout_warnings`, given the keys that are revoked or retired."""
        policy = self._node_directory.get_policy()
        return list_lockout_warnings(charter, find_unusable_credentials(charter, policy))

    def find_critical_credentials(self, charter: Charter) -> list[CriticalCredential]:
        policy = self._node_directory.get_policy()
        return find_critical_credentials(charter, find_unusable_credentials(charter, policy))

    def find_charter_key(self, text: str) -> str:
        """Resolve a full key or a name to a key that private actions can be sent to."""
        key = self._node_directory.lookup.find_key(text, for_authority=True)
        return encryption.validate_encryption_key(key)

    def trust(self, council_id: str) -> str:
        council_id = parse_council_id(council_id)
        self._node_directory.trust_files.add_trust_anchor("councils", council_id)
        return council_id

    def remove_trust(self, council_id: str) -> None:
        self._node_directory.trust_files.remove_trust_anchor(council_id)

    def list_trusted_ids(self) -> list[str]:
        return sorted(self._node_directory.trust_files.anchors.read().councils)

    def list_councils(self) -> list[Council]:
        """Return the trusted councils whose charters are in the log."""
        councils = map(self.repository.find_council, self.list_trusted_ids())
        return [council for council in councils if council is not None]

    def find_council(self, query: str | None) -> Council:
        """Find a trusted council by id, id prefix or name. Without `query`, return the only one."""
        query = (query or "").strip()
        if is_digest(query.lower()):
            return self.get_trusted_council(query.lower())
        matches = [council for council in self.list_councils() if _matches_query(council, query)]
        if len(matches) != 1:
            subject = f"{quote_untrusted(query)} matches" if query else "this node has"
            message = f"{subject} {len(matches)} trusted councils, and exactly one is needed"
            hint = Remedy.NAME_COUNCIL
            raise InputError(message, hint, kind="unknown_council")
        return matches[0]

    def find_seats(self, key: str) -> list[CouncilSeat]:
        """Return the seats of `key`, or of a key that it succeeds, in the trusted councils."""
        policy = self._node_directory.get_policy()
        seats = []
        for council in self.list_councils():
            charter = council.charter
            for seat, domain in charter.electorate.items():
                if key in (seat, policy.get_current_key(seat)):
                    seats.append(
                        CouncilSeat(
                            council.id,
                            council.name,
                            charter.names[seat],
                            domain,
                            is_seat_needed(charter, seat, policy),
                        )
                    )
        return seats

    def has_human_seat(self) -> bool:
        """Return whether this key itself votes in the domain `human` of a trusted council."""
        key = self._node_directory.key
        return any(council.charter.has_human_seat(key) for council in self.list_councils())

    def find_active_council(self, query: str | None, *, sync: bool) -> Council:
        if sync:
            # A failed sync is reported later, when the proposal is published.
            self._sync_service.sync_relays(push=False)
        council = self.find_council(query)
        if council.is_frozen:
            raise Refused("the council is frozen", Remedy.SHOW_COUNCIL, kind="council_frozen")
        return council

    def get_trusted_council(self, council_id: str) -> Council:
        if council_id not in self.list_trusted_ids():
            raise Refused(
                f"the council {council_id} is not trusted here",
                Remedy.TRUST_COUNCIL,
                kind="untrusted_council",
            )
        council = self.repository.find_council(council_id)
        if council is None:
            raise Refused(
                f"the charter of the council {council_id} has not arrived",
                Remedy.FETCH_CHARTER,
                kind="unknown_council",
            )
        return council

    def find_members_unable_to_post(self, charter: Charter, *, query_relays: bool) -> list[str]:
        has_open_relay = False
        if query_relays:
            self._sync_service.sync_relays(push=False)
            for relay in self._sync_service.relays.list_relays():
                with (
                    suppress(VeraError),
                    self._sync_service.open_connection(relay.url) as connection,
                ):
                    has_open_relay |= connection.fetch_discovery().document.get("access") == "open"
        policy = self._node_directory.get_policy()
        return [
            key
            for key in charter.electorate
            if policy.is_revoked(key)
            or not (key in charter.passkeys or has_open_relay or policy.can_post(key))
        ]


def _matches_query(council: Council, query: str) -> bool:
    if query in ("", council.name):
        return True
    return len(query) >= _MIN_ID_PREFIX_CHARS and council.id.startswith(query)
