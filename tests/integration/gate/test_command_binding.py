"""The files and variables that an approval of a command binds. No command is executed."""

import os
import re
from hashlib import sha256

import pytest

from support.paths import REPOSITORY_DIRECTORY
from vera.gate.command_binding import VOLATILE_VARIABLES, CommandBinding
from vera.wire.keys import Signer

SIGNER = Signer(bytes(32))


def compute_binding(*arguments):
    return CommandBinding(["sh", *arguments], "/bin/sh", SIGNER).compute_arguments()


def describe_file(path):
    return compute_binding(path)["files"][path]


@pytest.mark.parametrize(
    "argument",
    [
        "deploy.sh",
        "--file=deploy.sh",
        "@deploy.sh",
        "--data=@deploy.sh",
        "-fdeploy.sh",
        "--set=a=deploy.sh",
    ],
)
def test_file_in_an_argument_is_bound(workspace, argument):
    content = b"echo original\n"
    expected = {"sha256": sha256(content).hexdigest(), "size": 14, "text": content.decode()}
    assert compute_binding(argument)["files"]["deploy.sh"] == expected


def test_program_content_is_bound(workspace):
    with open("/bin/sh", "rb") as program:
        expected = sha256(program.read()).hexdigest()
    assert compute_binding()["files"]["/bin/sh"]["sha256"] == expected


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_text("replicas: 9\n"),
        lambda path: path.unlink(),
        lambda path: path.rename(path.with_name("other.yaml")),
        lambda path: path.chmod(0o755),
        lambda path: path.with_name("new.yaml").touch(),
    ],
    ids=["edit", "delete", "rename", "chmod", "create"],
)
def test_change_in_a_directory_changes_its_digest(workspace, change):
    original = describe_file("charts")
    change(workspace / "charts" / "web" / "values.yaml")
    assert describe_file("charts")["sha256"] != original["sha256"]


def test_new_timestamp_does_not_change_the_binding(workspace):
    original = compute_binding("charts", "deploy.sh")
    for name in ("charts/web/values.yaml", "deploy.sh"):
        os.utime(name, (1, 1))
    assert compute_binding("charts", "deploy.sh") == original


def test_symbolic_links_are_followed_without_looping(workspace, tmp_path):
    external_directory = tmp_path / "outside"
    external_directory.mkdir()
    (workspace / "charts" / "shared").symlink_to(external_directory)
    (external_directory / "loop").symlink_to(workspace / "charts")
    original = describe_file("charts")
    (external_directory / "values.yaml").touch()
    assert describe_file("charts")["sha256"] != original["sha256"]


def test_directory_digest_skips_metadata_directories(workspace, node):
    (workspace / ".git").mkdir()
    agent = node("workspace/agent")
    original = describe_file(".")
    (workspace / ".git" / "index").touch()
    agent.post("hello")
    assert describe_file(".") == original
    assert original["not_bound"] == "node directory agent"


@pytest.mark.parametrize(
    ("name", "content", "mode"),
    [
        ("prod.env", "A=1", 0o644),
        ("token", "A", 0o600),
        ("tls", "-----BEGIN PRIVATE KEY-----", 0o644),
    ],
)
def test_secret_file_is_bound_but_not_shown(workspace, name, content, mode):
    (workspace / name).write_text(content)
    (workspace / name).chmod(mode)
    original = describe_file(name)
    assert original.keys() == {"hmac", "size", "text_withheld"}
    (workspace / name).write_text(content + "2")
    assert describe_file(name)["hmac"] != original["hmac"]


def test_file_in_a_shell_script_argument_is_bound(workspace):
    assert "deploy.sh" in compute_binding("-ec", "true && sh 'deploy.sh';true")["files"]
    assert "deploy.sh" not in compute_binding("-m", "rename deploy.sh")["files"]


def test_unreadable_subdirectory_leaves_the_rest_bound(workspace, monkeypatch):
    def scan_directory(path, scandir=os.scandir):
        if path.endswith("web/"):
            raise PermissionError
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_directory)
    description = describe_file(".")
    assert description["not_bound"] == "unreadable directory charts/web/"
    assert "sha256" in description


def test_private_key_is_not_shown_to_voters(workspace, node):
    node("workspace/agent")
    assert describe_file("agent/identity.json").keys() == {"hmac", "size", "text_withheld"}


@pytest.mark.parametrize(
    ("limit", "path", "reason"),
    [
        ("MAX_BOUND_PATH_BYTES", "deploy.sh", "it is larger than 1 bytes"),
        ("MAX_BOUND_PATH_BYTES", "charts", "it is larger than 1 bytes"),
        ("MAX_BOUND_PATH_ENTRIES", "charts", "it has more than 1 entries"),
    ],
)
def test_path_over_a_limit_is_reported_as_not_bound(workspace, monkeypatch, limit, path, reason):
    monkeypatch.setattr(f"vera.limits.{limit}", 1)
    assert describe_file(path) == {"not_bound": reason}


def test_named_pipe_is_reported_without_being_opened(workspace):
    os.mkfifo("pipe")
    assert describe_file("pipe") == {"not_bound": "it is a device, a pipe or a socket"}


def test_only_volatile_variables_are_unbound(workspace, monkeypatch):
    original = compute_binding()
    monkeypatch.setenv("SHLVL", "7")
    assert compute_binding() == original
    monkeypatch.setenv("KUBECONFIG", "production")
    assert compute_binding() != original


def test_manual_lists_the_volatile_variables():
    manual = (REPOSITORY_DIRECTORY / "docs" / "gate.md").read_text()
    paragraph = manual.partition("terminals change them:")[2].partition("\n\n")[0]
    assert set(re.findall(r"`(\w+)`", paragraph)) == VOLATILE_VARIABLES
