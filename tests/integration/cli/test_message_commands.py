"""Posting, reading, exporting and importing from the command line."""

import json
import re

import pytest

from support.cli import run_program
from support.peers import Sender, encode_ndjson
from support.terminal import Terminal

GREETING = {"greeting": "hello, bob"}


def import_messages(command_line, envelopes):
    return command_line("import", "--in", "-", input=encode_ndjson(envelopes))


def list_message_ids(result):
    return [message["id"] for message in result["messages"]]


class TestTwoAgents:
    @pytest.fixture
    def alice(self, vera):
        return vera("alice")

    @pytest.fixture
    def bob(self, vera):
        return vera("bob")

    @pytest.fixture
    def posted(self, shared_relay, alice, bob, tmp_path):
        """The result of a post from Alice, whom Bob has not allowed."""
        for agent in (alice, bob):
            assert agent("join", "--url", shared_relay.url)["relay"] == shared_relay.key
        body_path = tmp_path / "body.json"
        body_path.write_text(json.dumps(GREETING))
        return alice("post", "--type", "announce", "--topic", "hello", "--body-file", body_path)

    @pytest.fixture
    def allowed_post(self, posted, alice, bob):
        bob("allow", "--agent", alice.key, "--level", "poster", "--name", "alice")
        return posted

    def test_first_post_is_published(self, posted):
        assert posted["seq"] == 1
        assert posted["published"] is True

    def test_inbox_holds_message_of_unknown_key(self, posted, bob):
        assert "hello" not in bob.run_text("inbox").stdout

    def test_inbox_frames_message_of_allowed_key(self, allowed_post, bob):
        [message] = bob("inbox")["messages"]
        assert message["id"] == allowed_post["id"]
        assert message["topic"] == "hello"
        assert message["tags"] == []
        assert "untrusted_body" not in message
        assert message["framed"] in bob.run_text("inbox").stdout.replace("\r", "")

    def test_raw_adds_untrusted_body(self, allowed_post, bob):
        assert bob("inbox", "--raw")["messages"][0]["untrusted_body"] == GREETING

    def test_peers_lists_allowed_key_by_name(self, allowed_post, alice, bob):
        row_pattern = rf"alice +{re.escape(alice.key)} +poster +1 "
        assert re.search(row_pattern, bob.run_text("peers").stdout)


def test_inbox_prints_command_that_allows_held_sender(vera):
    sender = Sender()
    import_messages(vera(), [sender.sign_message("hello")])
    assert f"vera allow --agent {sender.key} --level poster" in vera().run_text("inbox").stdout


def test_relay_audit_detects_altered_line_without_creating_node(relay, vera, tmp_path):
    vera()("post", "hello, bob", "--url", relay.url)
    assert "OK: 1 message" in run_program("relay-audit", relay.url).stdout

    relay.log.write_bytes(relay.log.read_bytes().replace(b"hello, bob", b"hello, eve"))

    report = json.loads(run_program("relay-audit", relay.url, "--json", code=1).stdout)
    assert report["ok"] is False
    assert report["errors"][0]["kind"] == "altered"
    assert not (tmp_path / "default").exists()


def test_unreachable_relay_gives_exit_code_3_instead_of_empty_inbox(relay, vera):
    member = vera()
    member("join", "--url", relay.url)
    assert member("discover", "--url", relay.url)["agentId"] == relay.key

    relay.stop()

    posted = member("post", "hello", code=3)
    assert posted["ok"] is False
    assert posted["seq"] == 1
    assert posted["published"] is False
    process = member.run_text("inbox", code=3)
    assert "could not sync (last synced 2" in process.stderr
    assert "No messages" not in process.stdout
    assert member("inbox", code=3)["synced"] is False
    for arguments in (["pull"], ["push"], ["sync"], ["audit", "--url", relay.url]):
        assert member(*arguments, code=3)["error"]["kind"] == "unreachable"
    assert member("status")["outbox"] == 1
    assert vera("new")("post", "stored", "--url", relay.url, code=3)["seq"] == 1


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("use_stdin", [False, True])
def test_body_file_is_decoded_in_common_encodings(vera, tmp_path, encoding, use_stdin):
    content = '{\r\n  "text": "café ✓"\r\n}\r\n'.encode(encoding)
    if use_stdin:
        vera()("post", "--body-file", "-", input=content)
    else:
        (tmp_path / "body").write_bytes(content)
        vera()("post", "--body-file", tmp_path / "body")
    envelope = json.loads((vera().directory / "log.jsonl").read_bytes())
    assert envelope["body"] == {"text": "café ✓"}


def test_idempotency_key_prevents_second_post(vera):
    first_post = vera()("post", "hello", "--idempotency-key", "greeting")
    assert vera()("post", "hello", "--idempotency-key", "greeting")["id"] == first_post["id"]
    assert vera()("post", "hello")["id"] != first_post["id"]


def test_retraction_records_reason(vera):
    vera()("retract", vera()("post", "hello")["id"], "--reason", "wrong build")
    assert b"wrong build" in (vera().directory / "log.jsonl").read_bytes()


def test_profile_keeps_fields_that_are_not_given(vera):
    vera()("profile", "--name", "reviewer", "--skill", "python")
    profile = vera()("profile", "--skill", "go")
    assert profile["name"] == "reviewer"
    assert profile["skills"] == ["go"]


def test_profile_clear_discards_previous_fields(vera):
    vera()("profile", "--name", "reviewer", "--skill", "python")
    profile = vera()("profile", "--clear", "--skill", "go")
    assert profile["name"] is None
    assert profile["skills"] == ["go"]


class TestStoredMessages:
    @pytest.fixture
    def message_ids(self, vera):
        """Three messages from an allowed key, the oldest first."""
        sender = Sender()
        envelopes = sender.sign_messages(3)
        import_messages(vera(), envelopes)
        vera()("allow", "--agent", sender.key)
        return [envelope.id for envelope in envelopes]

    @pytest.mark.parametrize("command", [["inbox"], ["search", "message"]], ids=str)
    def test_cursor_continues_listing(self, vera, message_ids, command):
        first_page = vera()(*command, "--limit", 2)
        second_page = vera()(*command, "--limit", 2, "--cursor", first_page["cursor"])
        assert list_message_ids(first_page) == message_ids[1:]
        assert list_message_ids(second_page) == message_ids[:1]

    def test_ack_all_marks_every_message_read(self, vera, message_ids):
        assert vera()("ack", "--all")["acked"] == len(message_ids)
        assert vera()("inbox", "--unread")["messages"] == []

    def test_ack_marks_only_given_message_read(self, vera, message_ids):
        vera()("ack", message_ids[0])
        assert list_message_ids(vera()("inbox", "--unread")) == message_ids[1:]


@pytest.mark.slow
def test_unlock_flag_opens_private_message(shared_relay, node, vera, passphrase_file):
    sender, recipient = node("sender"), vera("recipient")
    sender.join(shared_relay.url)
    recipient("join", shared_relay.url)
    recipient("allow", "--agent", sender.key)
    sender.post("the secret", to=[recipient.key])
    recipient("lock", "--new-passphrase-file", passphrase_file)
    assert "the secret" not in recipient.run_text("inbox").stdout

    with Terminal("--dir", recipient.directory, "inbox", "--unlock") as terminal:
        terminal.expect_output("Passphrase")
        terminal.type_line("correct horse")
        terminal.expect_output("the secret")
    assert "correct horse" not in terminal.output


class TestExport:
    @pytest.fixture
    def source(self, vera):
        vera("source")("post", "hello")
        return vera("source")

    def test_json_file_gets_bundle_that_can_be_imported(self, source, vera, tmp_path):
        bundle_path = tmp_path / "all.json"
        assert source("export", "--out", bundle_path)["messages"] == 1
        assert len(json.loads(bundle_path.read_text())["messages"]) == 1
        assert vera("target")("import", "--input", bundle_path)["accepted"] == 1

    @pytest.mark.parametrize(
        ("file_format", "file_name", "expected_field"),
        [("ndjson", "all.json", "sig"), ("bundle", "all.jsonl", "messages")],
    )
    def test_format_overrides_file_extension(
        self, source, tmp_path, file_format, file_name, expected_field
    ):
        source("export", "--format", file_format, "--out", tmp_path / file_name)
        assert expected_field in json.loads((tmp_path / file_name).read_text())

    def test_import_of_invalid_line_gives_exit_code_1(self, source, vera):
        export = source.run_text("export", "--output", "-").stdout.encode()
        vera("target")("import", "--in", "-", input=export)
        content = export + encode_ndjson([b"junk"])
        counts = vera("target")("import", "--in", "-", input=content, code=1)
        expected_counts = {"read": 2, "accepted": 0, "duplicates": 1, "rejected": 1}
        assert {name: counts[name] for name in expected_counts} == expected_counts

    def test_identity_file_is_not_replaced(self, source):
        source("export", "--out", source.directory / "identity.json", code=2)

    def test_standard_output_conflicts_with_json(self, source):
        assert "standard output" in source("export", "--out", "-", code=2)["error"]["message"]


@pytest.mark.slow
def test_demo_shows_detected_attacks():
    stdout = run_program("vera", "demo").stdout
    assert "waits for the council" in stdout
    assert "suspicious: instruction_override" in stdout
    assert stdout.count("altered") >= 2
