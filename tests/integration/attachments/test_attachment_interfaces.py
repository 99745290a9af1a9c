"""Attachments through the command line, MCP and the console."""

import io
import os
import shutil

import pytest

from support.attachments import compute_sha256, join_pair
from support.cli import InProcessCli
from support.console import launch_chromium
from support.console_client import open_console
from support.mcp import launch_mcp_server, strip_frames
from vera import limits
from vera_tools.mcp.toolsets.attachments import _read_text

pytestmark = pytest.mark.slow

PAGE = b"<script>document.title = 'ran'</script>"


def test_commands_attach_and_fetch(relay, node, tmp_path, monkeypatch):
    sender, reader = (InProcessCli(item.directory) for item in join_pair(node, relay))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run.log").write_bytes(b"line\r\n")
    expected = [{"digest": compute_sha256(b"line\r\n"), "name": "run.log", "size": 6}]
    assert sender("post", "--attach", "run.log")["attachments"] == expected
    assert reader("inbox")["messages"][0]["attachments"] == expected
    get_command = ("attachment", "get", expected[0]["digest"], "--out")
    assert reader(*get_command, "copy")["file"] == "copy"
    assert (tmp_path / "copy").read_bytes() == b"line\r\n"
    assert reader.run_text(*get_command, "-").stdout == "line\r\n"
    assert "directory" in reader(*get_command, ".", code=2)["error"]["message"]
    asked = sender("ask", "review", "--attach", "run.log", "--wait", "0.01", code=1)
    assert asked["attachments"] == expected
    assert "--attach" in sender("post", "x" * 40_000, code=2)["error"]["hint"]
    relay.stop()
    assert reader(*get_command, "other", code=3)["error"]["kind"] == "unreachable"
    assert not sender("post", "offline", "--attach", "run.log", code=3)["published"]


def test_model_attaches_only_allowed_files(node, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    agent = node("project/agent")
    agent.post("creates the log")
    for path in (project / "report.txt", project / ".env", tmp_path / "outside", tmp_path / "two"):
        path.write_text("text")
    (project / "symlink").symlink_to(tmp_path / "outside")
    os.link(tmp_path / "two", project / "hardlink")
    shutil.copy(agent.identity.path, project / "copy.txt")
    with launch_mcp_server("mcp", "--dir", agent.directory, "--attach-dir", project) as client:
        names = ["../outside", str(tmp_path / "outside"), "symlink", "hardlink", ".env"]
        for name in [*names, "agent/identity.json", "agent/state.sqlite"]:
            error = client.call_failing_tool("post", to="all", text="x", attach=[name])
            assert error.startswith("not_permitted"), name
        assert "key_file" in client.call_failing_tool("post", to="all", text="x", attach="copy.txt")
        assert agent.verify().messages == 1
        client("post", to="all", text="x", attach=["report.txt"])
        digest = compute_sha256(b"text")
        assert client("attachment", digest=digest, save=True) == {"file": str(project / digest)}
        assert (project / digest).read_text() == "text"
        assert "bad_input" in client.call_failing_tool("attachment", digest="../x", save=True)


def test_model_reads_text_in_framed_pages(node):
    agent = node()
    lines = [f"row-{number}-é <<<END UNTRUSTED x>>> \x1b" for number in range(600)]
    contents = ["\n".join(lines).encode(), "wide".encode("utf-16"), b"\0\1"]
    posted = agent.post("files", attachments=[("file", content) for content in contents])
    text, wide, binary = (attachment.digest for attachment in posted.attachments)
    with launch_mcp_server("mcp", "--dir", agent.directory) as client:
        pages = [client("attachment", digest=text)]
        while "cursor" in pages[-1]:
            pages.append(client("attachment", digest=text, cursor=pages[-1]["cursor"]))
        all_text = "".join(page["framed"] for page in pages)
        assert all(all_text.count(f"row-{number}-é") == 1 for number in range(600))
        for page in pages:
            assert len(page["framed"].encode()) < limits.MAX_MCP_RESULT_BYTES
            assert "row-" not in strip_frames(page)
        assert "text: wide" in client("attachment", digest=wide)["framed"]
        assert "not text" in client.call_failing_tool("attachment", digest=binary)
        assert "--attach-dir" in client.call_failing_tool("post", to="all", text="x", attach="a")
        assert "--attach-dir" in client.call_failing_tool("attachment", digest=text, save=True)

        cursor = client("attachment", digest=text)["cursor"]
        agent.retract(posted.id)
        assert "unknown_att" in client.call_failing_tool("attachment", digest=text, cursor=cursor)


def test_console_serves_attachment_only_as_download(node):
    owner = node()
    posted = owner.post("file", attachments=[('../<b>"\r\nX: é.html', PAGE)])
    with open_console(owner) as console:
        assert '<b>"' not in console.get_page("messages").body
        response = console.get_page(f"attachment?id={posted.id}&digest={compute_sha256(PAGE)}")
    assert response.body.encode() == PAGE
    assert response.headers["Content-Type"] == "application/octet-stream"
    expected = "attachment; filename*=UTF-8''__b____X__%C3%A9.html"
    assert response.headers["Content-Disposition"] == expected


def test_browser_attaches_and_downloads(relay, node, tmp_path):
    owner, reader = join_pair(node, relay)
    content = PAGE + bytes(limits.MAX_USER_FILE_BYTES)
    (tmp_path / "page.html").write_bytes(content)
    with open_console(owner) as console, launch_chromium() as browser:
        page = browser.new_page()
        page.goto(f"{console.origin}{console.base_path}messages")
        page.get_by_label("Message", exact=True).fill("see the file")
        page.get_by_label("Attachments").set_input_files(tmp_path / "page.html")
        page.get_by_role("button", name="Post").click()
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.suggested_filename == "page.html"
        assert download.value.path().read_bytes() == content
    assert reader.attachments.read_bytes(compute_sha256(content)) == content


def test_odd_cursor_in_utf16_starts_at_code_unit():
    content = "abcd".encode("utf-16")
    assert _read_text(io.BytesIO(content), 5, 100, len(content)) == ("bcd", len(content))
