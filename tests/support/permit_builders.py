"""Builds unsigned permits, whose keys are short names, and resolves them."""

from hypothesis import strategies as st

from vera import Level
from vera.trust.permits import InviteReceipt, Permit, PermitType
from vera.trust.resolution import PermitLedger, resolve_trust

NOW_MS = 100
INVITE_EXPIRY_MS = 50


def build_grant(issuer, key, level=Level.POSTER, seq=1, not_after=None):
    return Permit(PermitType.GRANT, issuer, seq, key, level, not_after)


def build_revocation(issuer, key):
    return Permit(PermitType.REVOKE, issuer, 1, key)


def build_invite(issuer, key="secret", level=Level.POSTER):
    return Permit(PermitType.INVITE, issuer, 1, key, level, INVITE_EXPIRY_MS, "relay")


def build_multi_use_invite(issuer, key="secret", uses=2, key_lifetime_ms=60, name="ci"):
    invite = build_invite(issuer, key)
    return invite._replace(name=name, uses=uses, key_lifetime_ms=key_lifetime_ms)


def build_name(issuer, key, name, seq=1):
    return Permit(PermitType.NAME, issuer, seq, key, name=name)


def build_receipt(member, redeemed_at_ms=INVITE_EXPIRY_MS, relay_key="relay", use=1):
    return InviteReceipt(relay_key, "secret", member, redeemed_at_ms, use)


def resolve_records(records):
    return resolve_trust(PermitLedger(records), ["root"], NOW_MS)


def resolve_level_names(*records):
    """Return the level of each key that has a grant, except the root."""
    trust = resolve_records(records)
    return {key: str(trust.get_level(key)) for key in trust.effective_grants if key != "root"}


member_keys = st.sampled_from(["root", "a", "b", "c", "d", "e"])
_invite_keys = st.sampled_from(["s", "t"])
_grants = st.builds(
    build_grant,
    issuer=member_keys,
    key=member_keys,
    level=st.sampled_from([*Level, Level.ADMIN, Level.ADMIN]),
    seq=st.integers(1, 3),
    not_after=st.sampled_from([None, None, 50, 150]),
).filter(lambda permit: permit.issuer != permit.subject)
_invite_levels = st.sampled_from([Level.OBSERVER, Level.POSTER, Level.MODERATOR])
_relay_keys = st.sampled_from(["relay", "a"])
permit_records = st.one_of(
    _grants,
    _grants.map(lambda permit: permit._replace(issuer="root")),
    st.builds(build_revocation, member_keys, member_keys | _invite_keys),
    st.builds(build_invite, member_keys, _invite_keys, _invite_levels),
    st.builds(InviteReceipt, _relay_keys, _invite_keys, member_keys, st.sampled_from([10, 60])),
)
permit_histories = st.lists(permit_records, min_size=4, max_size=25)
