"""Runs each procedure of `docs/procedures.md`, and checks its result."""

import re
import shlex
import shutil
from urllib.parse import urlsplit

import pytest

from support.cli import InProcessCli
from support.key_changes import get_levels, grant_level
from support.paths import REPOSITORY_DIRECTORY
from support.peers import Sender, list_bodies
from support.workstation import Workstation
from vera import Level, Node
from vera_tools.local_relay import LocalRelay

pytestmark = pytest.mark.slow

CHARTER = """
name = "ops"
[members]
ana = { key = "ana", domain = "human" }
bo = { key = "bo", domain = "infra" }
[rules.deploy]
threshold = "1"
"""


def read_commands(heading):
    text = (REPOSITORY_DIRECTORY / "docs/procedures.md").read_text()
    [section] = re.findall(rf"(?ms)^## {heading}\n(.*?)(?=^## |\Z)", text)
    return "".join(re.findall(r"(?ms)^```bash\n(.*?)^```", section)).splitlines()


class Team:
    """ana, who is the root, and bo. Both have a recovery code and a seat."""

    def __init__(self, directory, start_relay, open_node):
        self.open_node = open_node
        ana = open_node("ana")
        self.relay = start_relay("--root", ana.key)
        ana.join(self.relay.url, root=ana.key)
        self.run_command("vera rename --dir ana --agent you --name ana", {})
        link = self.run_command("vera invite --dir ana --name bo", {})["link"]
        bo = open_node("bo")
        bo.join(link)
        self.codes = {"ana": ana.keys.create_recovery_code(), "bo": bo.keys.create_recovery_code()}
        (directory / "code.txt").write_text(self.codes["bo"])
        self.council = ana.councils.create(CHARTER).council
        bo.sync()
        bo.councils.trust(self.council)
        self.keys = {"ana": ana.key, "bo": bo.key}
        self.variables = {"URL": self.relay.url, "COUNCIL": self.council}

    def run_command(self, command, variables):
        command = re.sub(r"\$([A-Z_]+)", lambda match: variables[match[1]], command)
        _, *arguments = shlex.split(command)
        if arguments[0] in ("vote", "revoke"):
            arguments.append("--yes")
        return InProcessCli("unused")(*arguments)

    def run_commands(self, commands):
        for command in commands:
            result = self.run_command(command, self.variables)
            if "link" in result:
                self.variables["LINK"] = result["link"]
            if result.get("acts"):
                self.variables["FIRST_ACT"] = result["acts"][0]["id"]
            for amendment in (*result.get("amendments", ()), result):
                if amendment.get("proposal"):
                    self.variables["AMENDMENT"] = amendment["proposal"]

    def approve_action(self, *voter_directories):
        """Assert that exactly these members have seats, and that their votes approve an action."""
        voters = [self.open_node(name) for name in voter_directories]
        proposal = voters[0].propose("Deploy", {}, private=True).digest
        for voter in voters:
            voter.sync()
            assert voter.councils.action(voter.tally(proposal)) is not None
            voter.vote(proposal, "yes")
        decision = voters[0].tally(proposal)
        assert decision.approved
        assert set(decision.charter.electorate) == {voter.key for voter in voters}


@pytest.fixture
def team(tmp_path, start_relay, node, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Team(tmp_path, start_relay, node)


def test_someone_joins(team, node):
    team.run_commands(read_commands("Someone joins"))
    team.approve_action("ana", "bo", "cy")
    assert node("bo").post("hello", to=["cy"]).to == (node("cy").key,)
    assert node("cy").key in node("cy").councils.find_council(None).charter.recovery_keys


def test_someone_leaves(team, node):
    team.run_commands(read_commands("Someone leaves"))
    team.approve_action("ana")
    assert get_levels(node("ana"), team.keys["bo"]) == ["revoked"]


@pytest.mark.parametrize(("owner", "other"), [("bo", "ana"), ("ana", "bo")])
def test_laptop_is_lost(team, node, tmp_path, owner, other):
    (tmp_path / "code.txt").write_text(team.codes[owner])
    shutil.rmtree(tmp_path / owner)
    commands = read_commands("A laptop is lost")
    team.run_commands(command.replace("--dir ana", f"--dir {other}") for command in commands)
    team.approve_action("new", other)
    assert node(other).post("hello", to=[owner]).to == (node("new").key,)
    assert get_levels(node(other), node("new").key) == ["admin" if owner == "ana" else "poster"]


@pytest.mark.embedded
def test_passphrase_is_forgotten(tmp_path, monkeypatch):
    with Workstation(tmp_path / "workstation", monkeypatch) as workstation:
        setup = workstation.run_init()
        workstation.install_client("claude")
        code_file = tmp_path / "code.txt"
        code_file.write_text(setup["recovery_code"])
        arguments = ("--url", setup["url"], "--code-file", code_file, "--keep-all")
        key = InProcessCli(workstation.repository / "new")("key", "recover", *arguments)["agentId"]

        for command in read_commands("A passphrase is forgotten"):
            command = command.replace("$OLD", str(workstation.directory))
            command = command.replace("$PORT", str(urlsplit(setup["url"]).port))
            program, *arguments = shlex.split(command)
            if program == "mv":
                for source in arguments[:-1]:
                    shutil.move(source, arguments[-1])
            else:
                result = workstation.vera(*arguments)
        assert (result["council"], result["problems"]) == (setup["council"], [])
        assert [member["key"] for member in workstation.vera("council", "show")["members"]] == [key]
        workstation.vera("doctor")


def test_key_is_stolen(team, node, tmp_path):
    grant_level(node("ana"), team.keys["bo"], Level.ADMIN)
    shutil.copytree(tmp_path / "bo", tmp_path / "thief")
    accomplice = Sender("accomplice")
    grant_level(node("thief"), accomplice.key)
    thief_key = node("thief").keys.rotate().key
    node("thief").post("forged")

    team.run_commands(read_commands("A key is stolen"))
    team.approve_action("new", "ana")
    ana = node("ana")
    assert get_levels(ana, node("new").key, thief_key, accomplice.key) == ["admin", None, None]
    assert list_bodies(ana.inbox()) == []


@pytest.mark.embedded
def test_relay_disk_is_lost(team, node, tmp_path, cleanup):
    node("bo").post("before")
    amendment = node("ana").keys.rotate().amendments[0].proposal
    node("bo").sync()
    node("bo").vote(amendment, "yes")
    node("ana").sync()
    team.relay.stop()
    shutil.rmtree(team.relay.directory)

    [root_key] = [
        grant["first_key"]
        for grant in team.run_command("vera trust --dir bo", {})["grants"]
        if grant["rank"] == 0
    ]
    assert root_key in InProcessCli("bo").run_text("trust").stdout
    start_command, *commands = read_commands("The relay's disk is lost")
    start_command = start_command.replace("$PORT", str(team.relay.port))
    _, _, _, directory, *options = shlex.split(start_command.replace("$ROOT", root_key))
    relay = cleanup.enter_context(LocalRelay(tmp_path / directory, *options))
    team.variables["RELAY_KEY"] = relay.key
    team.run_commands(commands)

    team.approve_action("ana", "bo")
    team.run_commands(["vera key recover --dir new --url $URL --code-file code.txt"])
    with Node(tmp_path / "new") as recovered:
        assert recovered.post("after", to=["ana"]).published
    assert list_bodies(node("ana").inbox()) == ["before", "after"]
