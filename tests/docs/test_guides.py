"""The commands in each guide run, and print what the guide shows."""

import re
import shlex

import pytest

from support.manual import find_missing_lines, read_blocks, read_vera_commands, run_script
from support.paths import REPOSITORY_DIRECTORY
from support.peers import Sender, import_envelopes
from vera import Level
from vera_tools.cli.main import vera

GUIDE_NAMES = sorted(
    page.name for page in REPOSITORY_DIRECTORY.glob("docs/*.md") if read_vera_commands(page)
)
# These commands run until they are stopped, or need another party. Each has a separate test.
PARSE_ONLY_PATTERN = re.compile(
    r"vera (relay|witness|console|(move|resume)-relay|apply|admit --(watch|grant)|inbox --follow"
    r"|gate --dir|gate (init|confirm)|voter|trust --witness|join --also)"
)


def write_example_files(directory, root, members):
    """Create the guides' council and the files that the guides use. Return the council's id."""
    keys_by_placeholder = {
        "GATE_KEY": members["gate"].key,
        "ANA_KEY": root.key,
        "BO_KEY": members["reviewer"].key,
        "CI_KEY": members["ci"].key,
        "PLANNER_KEY": members["ana"].key,
    }
    charter = read_blocks("docs/councils.md", "toml")[0]
    for placeholder, key in keys_by_placeholder.items():
        charter = charter.replace(placeholder, key)
    council_id = root.councils.create(charter).council
    gate_config = read_blocks("docs/gate.md", "toml")[0]
    gate_config = gate_config.replace("ID", council_id).replace("= 30", "= 0")
    contents = {
        "ops.toml": charter,
        "gate.toml": gate_config + 'echo = { rule = "deploy" }',
        "deploy.json": "{}",
        "request.json": "{}",
        "limits.json": read_blocks("docs/gate.md", "json")[0],
    }
    for name, content in contents.items():
        (directory / name).write_text(content)
    return council_id


def create_example_subject(guide_name, directory, root, members, council_id):
    """Return the id of the message or approved proposal that the guide's commands refer to."""
    if guide_name == "councils.md":
        proposal = root.propose("Deploy", {}).digest
    elif guide_name == "gate.md":
        members["gate"].councils.trust(council_id)
        command = "vera run --dir gate --config gate.toml -- echo"
        proposal = re.search(r"proposal (\w+) waits", run_script(command, directory, 1))[1]
    else:
        return root.post("a message").id
    members["ci"].councils.trust(council_id)
    for voter in (root, members["ci"]):
        voter.vote(proposal, "yes")
    return proposal


@pytest.mark.slow
@pytest.mark.parametrize("guide_name", GUIDE_NAMES)
def test_guide_runs_as_documented(guide_name, team, tmp_path, monkeypatch):
    root = team.root
    members = {name: team.add_member(name) for name in ("ana", "ci", "reviewer", "gate")}
    for name, member in members.items():
        root.allow(member.key, Level.POSTER, name)
    monkeypatch.setenv("VERA_DIR", str(root.directory))
    council_id = write_example_files(tmp_path, root, members)
    subject_id = create_example_subject(guide_name, tmp_path, root, members, council_id)
    members["ana"].post({"text": "Please build release 1.4"})
    forked_sender = Sender("forked")
    import_envelopes(root, [forked_sender.sign_message("a"), Sender("forked").sign_message("b")])
    replacements = {
        "3f2a91c0": subject_id,
        r"(?<=proof )ID": subject_id,
        r"\bID\b": council_id,
        "GATE_KEY|(?<=--gate )KEY": members["gate"].key,
        "RELAY_KEY": team.relay.key,
        r"(?<=--fork )KEY": forked_sender.key,
        r"\bKEY\b": members["ci"].key,
        "DIGEST": "0" * 64,
        '"THE LINK"': f"'{root.members.invite().link.text()}' --dir newcomer",
        r"\b(OTHER_)?URL\b": team.relay.url,
        "kubectl .*": "echo",
        "--wait 5m": "--wait 0.1",
        r"(?<=^vera vote)|(?<=^vera revoke)": " --yes",
        r"(?=vera council amend)": "sed -i.old s/^ci/build/ next.toml; ",
    }

    output = ""
    for command in read_vera_commands(f"docs/{guide_name}"):
        if PARSE_ONLY_PATTERN.match(command):
            _, name, *arguments = shlex.split(command, comments=True)
            vera.get_command(None, name).make_context(name, arguments)
            continue
        for pattern, replacement in replacements.items():
            command = re.sub(pattern, replacement, command)
        exit_code = 1 if command.startswith("vera ask") else 0  # no member replies
        (tmp_path / "code.txt").write_text(output)  # `vera key recover` finds the code in it
        output += run_script(command, tmp_path, exit_code)
        if links := re.findall(r'vera join --url ("\S+")', output):
            replacements['"THE LINK"'] = f"{links[-1]} --dir newcomer"
    documented_output = "".join(read_blocks(f"docs/{guide_name}", "text"))
    assert find_missing_lines(documented_output, output) == [], output
