"""Searches files for erased text, and builds erasure records and tombstones."""

from vera.transparency.merkle import hash_leaf
from vera.trust.erasure import build_erasure_draft
from vera.wire.tombstone import Target, build_tombstone

# One lowercase word, which the search index stores as it is.
SECRET = "zq7marmaladeoxide4417"
# For `inject_child_fault`: on a busy machine, a relay does not postpone the rewrite of a table.
LONG_REWRITE_WAIT = "from vera import limits; limits.MAX_REWRITE_WAIT_SECONDS = 9"


def list_files_with_text(directory, text=SECRET):
    """Return the relative path of each file below `directory` whose bytes include `text`."""
    # The search index omits a prefix that a word shares with the word before it.
    fragment = text[3:].encode()
    found_paths = []
    for path in sorted(directory.rglob("*")):
        try:
            if path.is_file() and fragment in path.read_bytes():
                found_paths.append(str(path.relative_to(directory)))
        except FileNotFoundError:
            continue  # A running process has removed a temporary file.
    return found_paths


def sign_erasure(sender, envelope, /, **false_claims):
    """Return the next envelope of `sender`, a `Sender`, as a record that erases `envelope`."""
    target = Target.from_envelope(envelope)._replace(**false_claims)
    draft = build_erasure_draft(target, hash_leaf(envelope.line))
    return sender.sign_message(draft.body, topic=draft.topic)


def publish_erasure(node, envelope, *, push=True, **false_claims):
    """Publish a record that erases `envelope`, without the checks of `Node.erase`."""
    target = Target.from_envelope(envelope)._replace(**false_claims)
    draft = build_erasure_draft(target, hash_leaf(envelope.line))
    [posted] = node.sync_service.publish_drafts([draft], push=push)
    return posted


def build_tombstone_line(envelope, **false_claims):
    target = Target.from_envelope(envelope)._replace(**false_claims)
    return build_tombstone(target, hash_leaf(envelope.line), len(envelope.line)).line


def replace_line(log_path, old_line, new_line):
    content = log_path.read_bytes()
    assert old_line in content
    log_path.write_bytes(content.replace(old_line, new_line))


def summarize_report(report):
    """Return the erased count, the kinds of the errors and the kinds of the findings."""
    errors = [problem.kind for problem in report.errors.items]
    return report.erased, errors, [problem.kind for problem in report.findings.items]
