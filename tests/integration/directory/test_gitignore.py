"""`git add .` never stages a node's files, and always stages the user's files."""

import os
import shutil
import subprocess

import pytest

from support.paths import TEST_DIRECTORY
from vera import Node, limits
from vera.directory.identity import Identity
from vera.system import files

RELEASED_DIRECTORIES = sorted(TEST_DIRECTORY.glob("formats/*/node"))


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    subprocess.run(["git", "init", "-q", tmp_path / "project"], check=True)
    return tmp_path / "project"


def list_git_files(repository, *options):
    output = subprocess.check_output(["git", "ls-files", *options], cwd=repository, text=True)
    return set(output.split())


def stage_files(repository):
    subprocess.run(["git", "add", "."], cwd=repository, check=True)
    return list_git_files(repository)


def create_node_files(directory):
    with Node(directory) as node:
        node.post("a message", push=False)
        node.node_directory.trust_root(node.key)


def test_new_directory_is_ignored(repository):
    create_node_files(repository / "agent")
    assert (repository / "agent/.gitignore").read_text() == "*\n"
    assert stage_files(repository) == set()


@pytest.mark.parametrize(
    "released_directory", RELEASED_DIRECTORIES, ids=lambda path: path.parent.name
)
def test_existing_directory_is_ignored_once_opened(repository, released_directory):
    directory = shutil.copytree(released_directory, repository / "node")
    assert "node/relay/identity.json" in list_git_files(repository, "--others")
    Node(directory).close()
    assert stage_files(repository) == set()


def test_project_files_are_not_ignored(repository):
    project_files = {"main.py", "uv.lock", "relay/server.py", "data.sqlite", "src/trust.json"}
    for name in project_files:
        (repository / name).parent.mkdir(exist_ok=True)
        (repository / name).touch()
    create_node_files(repository)
    assert stage_files(repository) == project_files | {".gitignore"}


def test_empty_working_directory_is_not_ignored(repository, monkeypatch):
    directory = repository / "new"
    directory.mkdir()
    monkeypatch.chdir(directory)
    create_node_files(".")
    (directory / "main.py").touch()
    assert stage_files(repository) == {"new/main.py", "new/.gitignore"}


def test_relay_files_in_project_root_are_ignored(repository, start_relay, node, monkeypatch):
    monkeypatch.setattr(limits, "DEFAULT_ARGON2_BYTES", 8 * limits.KIB)
    relay = start_relay("--open", name="project")
    owner = node("project")
    owner.join(relay.url)
    owner.post("a message")
    owner.node_directory.identity.lock_key("correct horse")
    assert stage_files(repository) == {".gitignore"}


@pytest.mark.parametrize("content", [b"", b"build", b"build\r\n", b"*\n!*.json\n!.gitignore\n"])
def test_existing_gitignore_is_extended(repository, content):
    (repository / ".gitignore").write_bytes(content)
    create_node_files(repository)
    assert (repository / ".gitignore").read_bytes().startswith(content + b"\n")
    assert stage_files(repository) == {".gitignore"}


def test_reopening_does_not_change_gitignore(repository):
    create_node_files(repository)
    fingerprint = files.compute_fingerprint(repository / ".gitignore")
    create_node_files(repository)
    assert files.compute_fingerprint(repository / ".gitignore") == fingerprint


def test_symlink_target_is_not_changed(repository, tmp_path):
    target = tmp_path / "target"
    target.write_text("user content\n")
    (repository / ".gitignore").symlink_to(target)
    create_node_files(repository)
    assert target.read_text() == "user content\n"


def test_unwritable_directory_opens(tmp_path, monkeypatch):
    def deny_write(path, content):
        raise PermissionError(path)

    expected_key = Identity(tmp_path).key
    (tmp_path / ".gitignore").unlink()
    monkeypatch.setattr(files, "replace_file", deny_write)  # root bypasses file modes
    assert Identity(tmp_path).key == expected_key
