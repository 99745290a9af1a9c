"""How the trust files of several directories are merged into a relay's database."""

import pytest

from vera_relay.storage.trust_entries import merge_entries, replace_roots

ROOT = {"roots R": "present"}
NAME = "allowlist K"
ABSENT = object()


def build_entries(level):
    return ROOT if level is ABSENT else ROOT | {NAME: level}


@pytest.mark.parametrize(
    ("shared", "local", "expected"),
    [
        ("observer", ABSENT, "observer"),
        (ABSENT, "poster", "poster"),
        ("observer", "poster", "observer"),
        ("poster", "observer", "observer"),
        (None, "poster", None),
    ],
)
def test_new_directory_never_raises_or_restores_an_entry(shared, local, expected):
    merged = merge_entries(build_entries(shared), build_entries(local), None)
    assert merged == build_entries(expected)


@pytest.mark.parametrize(
    ("shared", "published", "local", "expected"),
    [
        ("observer", "poster", "poster", "observer"),
        ("observer", ABSENT, "poster", "poster"),
        ("poster", "poster", ABSENT, None),
        ("observer", "poster", ABSENT, "observer"),
    ],
)
def test_known_directory_applies_only_its_changes(shared, published, local, expected):
    merged = merge_entries(build_entries(shared), build_entries(local), build_entries(published))
    assert merged == build_entries(expected)


def test_last_root_is_not_removed():
    assert merge_entries(ROOT, {}, ROOT) == ROOT


def test_only_a_new_root_replaces_the_others():
    entries = ROOT | {"roots S": "present"}
    assert replace_roots(entries, "S") == entries
    assert replace_roots(entries, "T") == {"roots R": None, "roots S": None, "roots T": "present"}
