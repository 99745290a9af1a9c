"""Detection and repair of changes that another program made to the log or its head."""

import json
from dataclasses import dataclass
from itertools import count

import pytest

from support.log_edits import (
    MESSAGE_COUNT,
    edit_log,
    forge_line,
    make_line_edit,
    overwrite_body,
    populate_log,
)
from support.peers import Sender, import_envelopes, list_bodies, list_problem_kinds
from vera import Level, Node, StoreError, limits
from vera.log.report import Report
from vera.system import files
from vera.wire import proof_of_work
from vera.wire.canonical import encode_canonical
from vera.wire.envelope import parse_envelope

BODIES_WITHOUT_THIRD = [f"message {number}" for number in (1, 2, 4, 5, 6)]


def replace_stamp(line):
    envelope = parse_envelope(line)
    candidates = (f"z{number}" for number in count())
    stamp = next(
        text for text in candidates if proof_of_work.is_stamped(envelope.signed_bytes, text)
    )
    return encode_canonical(envelope.fields | {"pow": stamp}) + b"\n"


def insert_first_line(lines):
    return [Sender("inserted").sign_message().line + b"\n", *lines]


# Each case is an edit of the log, and the kind and line number of each expected error.
DAMAGE_CASES = {
    "invalid JSON": (make_line_edit(2, lambda line: b"{oops\n"), [("corrupt_line", 3)]),
    "zero bytes": (
        make_line_edit(2, lambda line: bytes(2 * limits.MIB) + b"\n"),
        [("corrupt_line", 3)],
    ),
    "body overwritten": (make_line_edit(2, overwrite_body), [("altered", 3)]),
    "line forged": (make_line_edit(2, forge_line), [("altered", 3)]),
    "last line forged": (make_line_edit(5, forge_line), [("altered", 6)]),
    "stamp replaced": (make_line_edit(2, replace_stamp), [("altered", 3)]),
    "duplicate appended": (lambda lines: [*lines, lines[1]], [("duplicate", 7)]),
    "duplicate inserted": (lambda lines: [*lines[:2], *lines[1:]], [("duplicate", 3)]),
    "line removed": (lambda lines: lines[:2] + lines[3:], [("removed_line", 3)]),
    "first line removed": (lambda lines: lines[1:], [("removed_line", 1)]),
    "log truncated": (lambda lines: lines[:4], [("cut_tail", 5)]),
    "log emptied": (lambda lines: [], [("cut_tail", 1)]),
    "lines swapped": (lambda lines: [lines[1], lines[0], *lines[2:]], [("moved_line", 2)]),
    "line moved up": (lambda lines: [lines[5], *lines[:5]], [("moved_line", 1)]),
    "line moved down": (lambda lines: [*lines[1:], lines[0]], [("moved_line", 6)]),
    "line inserted": (insert_first_line, [("inserted_line", 1)]),
    "last line truncated": (
        make_line_edit(5, lambda line: line[:50]),
        [("torn_tail", 6), ("cut_tail", 6)],
    ),
}


@dataclass
class DamageScenario:
    """Observations of a log that is damaged, then appended to, and then repaired."""

    expected_errors: list[tuple[str, int]]
    damaged_content: bytes
    report_after_damage: Report
    bodies_after_damage: list[str]
    report_after_append: Report
    bodies_after_append: list[str]
    backup_content: bytes
    report_after_repair: Report
    bodies_after_repair: list[str]


@pytest.fixture(scope="module", params=DAMAGE_CASES)
def scenario(request, tmp_path_factory):
    transform_lines, expected_errors = DAMAGE_CASES[request.param]
    with Node(tmp_path_factory.mktemp("damaged")) as node:
        edit_log(populate_log(node), transform_lines)
        damaged_content = (node.directory / "log.jsonl").read_bytes()
        report_after_damage = node.verify()
        bodies_after_damage = list_bodies(node.inbox())

        other_sender = Sender("other")
        node.allow(other_sender.key, Level.POSTER)
        import_envelopes(node, [other_sender.sign_message("new message")])
        node.post("own message")
        bodies_after_append = list_bodies(node.inbox())
        report_after_append = node.verify()

        backup_directory = node.repair_log().backup_directory
        return DamageScenario(
            expected_errors,
            damaged_content,
            report_after_damage,
            bodies_after_damage,
            report_after_append,
            bodies_after_append,
            backup_content=(backup_directory / "log.jsonl").read_bytes(),
            report_after_repair=node.verify(),
            bodies_after_repair=list_bodies(node.inbox()),
        )


@pytest.fixture
def reader(node):
    return populate_log(node())


def test_verify_reports_damage_with_line_number(scenario):
    assert list_problem_kinds(scenario.report_after_damage.errors) == scenario.expected_errors


def test_inbox_omits_edited_body(scenario):
    assert "EVIL" not in str(scenario.bodies_after_damage)


def test_damaged_log_accepts_new_messages(scenario):
    assert scenario.bodies_after_append[-1] == "new message"


def test_append_does_not_clear_damage(scenario):
    # An append moves an incomplete last line to a separate file.
    expected = [(kind, line) for kind, line in scenario.expected_errors if kind != "torn_tail"]
    assert list_problem_kinds(scenario.report_after_append.errors) == expected


def test_repair_restores_log_with_same_messages(scenario):
    assert scenario.report_after_repair.ok
    assert scenario.bodies_after_repair == scenario.bodies_after_append


def test_repair_backs_up_damaged_log(scenario):
    complete_lines, _, _ = scenario.damaged_content.rpartition(b"\n")
    assert scenario.backup_content.startswith(complete_lines)


def test_intact_log_verifies(reader):
    report = reader.verify()
    assert report.ok
    assert report.messages == MESSAGE_COUNT
    assert report.senders == 1
    assert report.findings.total_count == 0


def test_repair_skips_intact_log(reader):
    assert reader.repair_log().backup_directory is None


def test_verify_reports_torn_tail(reader):
    edit_log(reader, lambda lines: [*lines, lines[0][:50]])
    assert list_problem_kinds(reader.verify().errors) == [("torn_tail", 7)]
    assert len(reader.inbox().messages) == MESSAGE_COUNT


@pytest.mark.parametrize(
    "deleted_names", [["index.sqlite"], ["index.sqlite", "head.json", "log.tree"]]
)
def test_rebuilt_index_omits_forged_line(reader, node, deleted_names):
    reader.close()
    edit_log(reader, make_line_edit(2, forge_line))
    for name in deleted_names:
        (reader.directory / name).unlink()
    inbox = node().inbox()
    assert list_bodies(inbox) == BODIES_WITHOUT_THIRD
    assert inbox.damaged


def test_inbox_omits_edit_with_unchanged_fingerprint(reader, monkeypatch):
    log_path = reader.directory / "log.jsonl"
    compute_real_fingerprint = files.compute_fingerprint
    original_fingerprint = compute_real_fingerprint(log_path)

    def compute_stale_fingerprint(file):
        return original_fingerprint if file == log_path else compute_real_fingerprint(file)

    monkeypatch.setattr(files, "compute_fingerprint", compute_stale_fingerprint)
    edit_log(reader, make_line_edit(2, overwrite_body))
    assert list_bodies(reader.inbox()) == BODIES_WITHOUT_THIRD


def test_restored_log_is_not_damaged(reader):
    log_path = reader.directory / "log.jsonl"
    original_content = log_path.read_bytes()
    edit_log(reader, lambda lines: lines[:3])
    assert reader.inbox().damaged
    log_path.write_bytes(original_content)
    inbox = reader.inbox()
    assert not inbox.damaged
    assert len(inbox.messages) == MESSAGE_COUNT


def test_intact_log_verifies_without_tree_file(reader):
    (reader.directory / "log.tree").unlink()
    assert reader.verify().ok


def test_truncation_is_reported_without_tree_file(reader):
    (reader.directory / "log.tree").unlink()
    edit_log(reader, lambda lines: lines[:4])
    assert list_problem_kinds(reader.verify().errors) == [("missing_lines", None)]


def test_reordering_is_reported_without_tree_file(reader):
    (reader.directory / "log.tree").unlink()
    edit_log(reader, reversed)
    assert list_problem_kinds(reader.verify().errors) == [("head_mismatch", None)]


def edit_head(node, changes):
    path = node.directory / "head.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("changes", [{"size": -1}, {"end": "0"}, {"root": "x"}, {"unknown": 1}])
def test_verify_reports_invalid_head_field(reader, changes):
    edit_head(reader, changes)
    assert list_problem_kinds(reader.verify().errors) == [("bad_head", None)]


def test_verify_refuses_newer_head_version(reader):
    edit_head(reader, {"v": 2})
    with pytest.raises(StoreError) as raised:
        reader.verify()
    assert raised.value.kind == "unknown_format"


def test_malformed_head_blocks_reads_until_repair(reader):
    (reader.directory / "log.tree").unlink()
    edit_log(reader, lambda lines: lines[:4])
    (reader.directory / "head.json").write_text("{")
    assert list_problem_kinds(reader.verify().errors) == [("bad_head", None)]
    with pytest.raises(StoreError, match=r"head\.json"):
        reader.inbox()
    reader.repair_log()
    assert len(reader.inbox().messages) == 4
