"""The entries of a relay's trust files as PostgreSQL stores them. See `spec/store.md`."""

import json

from vera.directory.trust_files import TrustFiles
from vera.trust.levels import LEVELS_BY_NAME
from vera.wire.canonical import Json

# A name is a kind, a space and a subject. The value is a level in the allow-list, and otherwise
# `PRESENT`. None marks a removed entry, so that an outdated directory does not add it again.
type TrustEntries = dict[str, str | None]

PRESENT = "present"
ALLOWLIST_KIND = "allowlist"
ROOTS_KIND = "roots"
PERMITS_KIND = "permits"
_ANCHOR_KINDS = (ROOTS_KIND, "operators", "legacyOperators")


def read_entries(trust_files: TrustFiles, published: TrustEntries) -> TrustEntries:
    """Return the entries of `trust_files`. A missing file keeps its entries in `published`."""
    anchors = trust_files.anchors.read()
    entries: TrustEntries = {}
    for key, level in trust_files.allowlist.read().items():
        entries[f"{ALLOWLIST_KIND} {key}"] = str(level)
    key_sets = (anchors.roots, anchors.operators, anchors.legacy_operators)
    for kind, keys in zip(_ANCHOR_KINDS, key_sets, strict=True):
        entries |= {f"{kind} {key}": PRESENT for key in keys}
    for permit in trust_files.permits.read():
        entries[f"{PERMITS_KIND} {json.dumps(permit, sort_keys=True)}"] = PRESENT

    paths = dict.fromkeys(_ANCHOR_KINDS, trust_files.anchors.path)
    paths |= {ALLOWLIST_KIND: trust_files.allowlist.path, PERMITS_KIND: trust_files.permits.path}
    for kind, path in paths.items():
        if not path.exists():
            entries |= {
                f"{kind} {key}": value for key, value in select_kind(published, kind).items()
            }
    return entries


def write_entries(trust_files: TrustFiles, entries: TrustEntries) -> None:
    """Make `trust_files` hold `entries` and no others. Councils and witnesses are kept."""
    anchors: dict[str, Json] = {kind: sorted(select_kind(entries, kind)) for kind in _ANCHOR_KINDS}
    trust_files.anchors.update(lambda document: document | anchors)
    trust_files.allowlist.update(lambda _: select_kind(entries, ALLOWLIST_KIND))
    permits = [json.loads(text) for text in sorted(select_kind(entries, PERMITS_KIND))]
    if permits != trust_files.permits.read():  # A new file makes the relay read every permit again.
        trust_files.permits.update(lambda _: permits)


def select_kind(entries: TrustEntries, kind: str) -> dict[str, str]:
    """Return the value of each subject of `kind`, without the removed ones."""
    prefix = f"{kind} "
    return {
        name.removeprefix(prefix): value
        for name, value in entries.items()
        if name.startswith(prefix) and value is not None
    }


def merge_entries(
    shared: TrustEntries, local: TrustEntries, published: TrustEntries | None
) -> TrustEntries:
    """Return `shared` with the changes from `published` to `local`.

    `published` is None for a new directory, whose files may be older than any shared entry.
    """
    merged = dict(shared)
    if published is None:
        for name, value in local.items():
            if name not in shared or _is_stricter(value, shared[name]):
                merged[name] = value
        return merged
    for name, value in local.items():
        if published.get(name) != value:
            merged[name] = value
    for name in published.keys() - local.keys():
        # Removing an entry that admitted a key does not undo another directory's entry for it.
        if shared.get(name) == published[name]:
            merged[name] = None
    if not select_kind(merged, ROOTS_KIND):  # Without a root, each process would be its own.
        merged |= {f"{ROOTS_KIND} {key}": PRESENT for key in select_kind(shared, ROOTS_KIND)}
    return merged


def replace_roots(entries: TrustEntries, root: str) -> TrustEntries:
    """Return `entries` with `root` as the only root, unless it is already one of the roots."""
    roots = select_kind(entries, ROOTS_KIND)
    if root in roots:
        return entries
    removed_roots = dict.fromkeys(f"{ROOTS_KIND} {key}" for key in roots)
    return entries | removed_roots | {f"{ROOTS_KIND} {root}": PRESENT}


def _is_stricter(value: str | None, other_value: str | None) -> bool:
    if value not in LEVELS_BY_NAME or other_value not in LEVELS_BY_NAME:
        return False
    return LEVELS_BY_NAME[value] < LEVELS_BY_NAME[other_value]
