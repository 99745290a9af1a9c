"""Erasure through the command line, MCP and the console."""

import pytest

from support.cli import InProcessCli
from support.console_client import open_console
from support.erasure import SECRET, list_files_with_text
from support.mcp import launch_mcp_server
from support.peers import Sender, import_envelopes
from support.terminal import Terminal
from vera import Level


def test_command_needs_confirmation(node):
    vera = InProcessCli(node().directory)
    message_id = vera("post", SECRET)["id"]
    assert "--yes" in vera("erase", message_id, code=2)["error"]["hint"]
    assert list_files_with_text(vera.directory) == ["log.jsonl"]
    assert vera("erase", message_id[:8], "--yes")["erased"] == message_id
    assert list_files_with_text(vera.directory) == []
    assert vera("verify")["erased"] == 1


@pytest.mark.slow
@pytest.mark.parametrize(("answer", "paths"), [("n", ["log.jsonl"]), ("y", [])])
def test_command_asks_at_terminal(node, answer, paths):
    author = node()
    with Terminal("erase", author.post(SECRET).id, "--dir", author.directory) as terminal:
        terminal.expect_output("Permanently erase")
        terminal.type_line(answer)
        terminal.expect_output("Erased|nothing was erased")
    assert list_files_with_text(author.directory) == paths


@pytest.mark.slow
def test_commands_count_erasure_of_admin(team):
    author = team.add_member("author")
    message_id = author.post(SECRET).id
    result = InProcessCli(team.root.directory)("erase", message_id, "--yes")
    assert (result["published"], result["unconfirmed_relays"]) == (True, [])
    (team.relay.log.parent / "erasures.txt").unlink()
    for report in (
        InProcessCli(team.relay.log.parent)("verify"),
        InProcessCli(author.directory)("audit"),
    ):
        assert (report["erased"], report["findings"]) == (1, [])


@pytest.mark.slow
def test_model_erases_only_own_message(node):
    admin = node()
    other_envelope = Sender().sign_message("kept")
    import_envelopes(admin, [other_envelope])
    message_id = admin.post(SECRET).id
    with launch_mcp_server("mcp", "--admin", "--dir", admin.directory) as client:
        assert "not_authorized" in str(client.call_failing_tool("erase", id=other_envelope.id))
        assert client("erase", id=message_id) == {"erased": message_id}
        assert client("verify")["erased"] == 1
    assert list_files_with_text(admin.directory) == []


@pytest.mark.slow
def test_console_erases_after_confirmation(node):
    admin = node()
    author = Sender()
    admin.allow(author.key, Level.POSTER)
    envelope = author.sign_message(SECRET)
    import_envelopes(admin, [envelope])
    with open_console(admin) as console:
        assert f'href="erase?id={envelope.id}"' in console.get_page("messages").body
        digest = console.get_page(f"erase?id={envelope.id}").get_field_value("digest")
        assert console.post_form("erase", digest=envelope.id).status == 400
        assert SECRET in console.read_text("messages")
        page = console.read_text(console.post_form("erase", digest=digest).headers["Location"])
        assert "erased" in page
        assert list_files_with_text(admin.directory) == []
