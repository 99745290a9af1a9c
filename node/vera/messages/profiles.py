"""The profile record: the name and skills that a key claims. They remain its own claims."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from vera import limits
from vera.errors import InputError
from vera.framing.frames import build_frame
from vera.framing.tagging import detect_tags
from vera.log.store import Store
from vera.text.escaping import escape_untrusted, quote_untrusted
from vera.wire.canonical import Json
from vera.wire.envelope import Draft, Envelope

PROFILE_TOPIC = "vera/profile"

_SKILL_PATTERN = re.compile(r"[a-z0-9][a-z0-9+#._-]{0,31}")


@dataclass(frozen=True)
class Profile:
    id: str
    key: str
    claimed_name: str | None = field(repr=False)  # Escaped.
    claimed_skills: tuple[str, ...] = field(repr=False)

    @property
    def framed(self) -> str:
        sections = []
        if self.claimed_name:
            sections.append(("claimed name", self.claimed_name))
        if self.claimed_skills:
            sections.append(("claimed skills", ", ".join(self.claimed_skills)))
        tags = detect_tags([text for _, text in sections])
        return build_frame(self.id, [f"profile of {self.key}"], tags, sections)


def normalize_skill(text: str) -> str:
    skill = text.strip().lower()
    if not _SKILL_PATTERN.fullmatch(skill):
        hint = "a skill is one word of up to 32 letters, digits and + # . _ -"
        raise InputError(f"{quote_untrusted(text)} is not a valid skill", hint)
    return skill


def build_profile_draft(name: str | None, skills: Sequence[str]) -> Draft:
    if isinstance(skills, str):
        raise InputError("`skills` must be a list, not a string")
    unique_skills = {normalize_skill(skill) for skill in skills}
    body = {"name": name, "skills": sorted(unique_skills)}
    if not _is_valid_body(body):
        raise InputError(
            f"a profile has a name of 1 to {limits.MAX_PROFILE_NAME_CHARS} characters, "
            f"and at most {limits.MAX_PROFILE_SKILLS} skills"
        )
    return Draft("hello", PROFILE_TOPIC, body)


def read_profiles(store: Store, senders: Collection[str]) -> dict[str, Profile]:
    """Return, by key, the latest profile of each of `senders`. A malformed one is omitted."""
    entries = store.query_index(
        lambda index: index.records.list_latest_records(PROFILE_TOPIC, senders)
    )
    profiles = {}
    for envelope in store.read_envelopes(entries):
        if profile := _parse_profile(envelope):
            profiles[profile.key] = profile
    return profiles


def _parse_profile(envelope: Envelope) -> Profile | None:
    body = envelope.fields["body"]
    if not _is_valid_body(body):
        return None
    name = None if body["name"] is None else escape_untrusted(body["name"])
    return Profile(envelope.id, envelope.sender, name, tuple(body["skills"]))


def _is_valid_body(body: Json) -> bool:
    if type(body) is not dict or "name" not in body or "skills" not in body:
        return False
    return _is_valid_name(body["name"]) and _is_valid_skill_list(body["skills"])


def _is_valid_name(name: Json) -> bool:
    if name is None:
        return True
    return type(name) is str and 1 <= len(name) <= limits.MAX_PROFILE_NAME_CHARS


def _is_valid_skill_list(skills: Json) -> bool:
    if type(skills) is not list or len(skills) > limits.MAX_PROFILE_SKILLS:
        return False
    return all(type(skill) is str and _SKILL_PATTERN.fullmatch(skill) for skill in skills)
