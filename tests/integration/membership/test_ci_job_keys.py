"""Invites with `uses`, which admit a short-lived key for each CI job."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cli import InProcessCli
from support.commons_scenario import can_post
from support.manual import find_missing_lines, read_blocks, run_script
from support.peers import send_request
from support.polling import wait_until
from vera import Refused
from vera.trust import permits
from vera.wire.keys import Signer

pytestmark = pytest.mark.slow

WILDCARD_CHARTER = """
name = "ops"
proposers = ["*"]
members.owner = { key = "you", domain = "agent" }
rules.deploy = { approvals = 1 }
"""


def redeem_with_new_key(relay, link):
    redemption = permits.sign_redemption(link.secret, Signer(), link.relay)
    return send_request(relay, "/invite", json.dumps(redemption)).json.get("reason")


def join_jobs(node, link, *directory_names):
    jobs = [node(name) for name in directory_names]
    assert [job.join(link.text()).error for job in jobs] == [None] * len(jobs)
    return jobs


def assert_use_count_holds(root, relays):
    link = root.members.invite(name="ci", uses=12).link
    with ThreadPoolExecutor(20) as pool:
        request_relays = relays * (20 // len(relays))
        reasons = list(pool.map(redeem_with_new_key, request_relays, [link] * 20))
    assert (reasons.count(None), reasons.count("invite_spent")) == (12, 8)
    root.sync()
    [invite] = root.members.list_invites()
    names = {root.lookup.get_name(key) for key in invite.redeemers}
    assert names == {f"ci-{number}" for number in range(1, 13)}


def test_use_count_holds_under_concurrent_redemption(team):
    assert_use_count_holds(team.root, [team.relay])


def test_use_count_holds_across_relay_processes(postgres, start_relay, node):
    options = ("--private", "--database", postgres.create_database())
    relays = [start_relay(*options, name=name) for name in ("server", "other")]
    assert_use_count_holds(node("server"), relays)


def test_concurrent_invites_reserve_distinct_names(team, node):
    team.add_member("first")
    admins = [node("server") for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        invites = list(pool.map(lambda admin: admin.members.invite(name="ci", uses=5), admins))
    assert sorted(invite.permit.name_offset for invite in invites) == [0, 5, 10, 15]


def test_repeated_join_takes_one_use(team, node):
    link = team.root.members.invite(uses=2).link
    *_, last_job = join_jobs(node, link, "first", "first", "second")
    assert last_job.lookup.get_name(last_job.key) == "job-2"


def test_revoking_one_job_leaves_others_and_invite(team, node):
    link = team.root.members.invite(name="ci", uses=3).link
    first, second = join_jobs(node, link, "first", "second")
    process = InProcessCli(team.root.directory).run_text("revoke", "--agent", "ci-1", "--yes")
    assert "still open" in process.stderr
    [third] = join_jobs(node, link, "third")
    assert [can_post(job) for job in (first, second, third)] == [False, True, True]
    assert redeem_with_new_key(team.relay, link) == "invite_spent"


def test_withdrawal_removes_every_job(team, node):
    link = team.root.members.invite(name="ci", uses=3).link
    jobs = join_jobs(node, link, "first", "second")
    arguments = ("invite", f"--withdraw={link.secret.key}", "--yes")
    assert set(InProcessCli(team.root.directory)(*arguments)["fallen"]) == {job.key for job in jobs}
    assert [can_post(job) for job in jobs] == [False, False]
    assert redeem_with_new_key(team.relay, link) == "invite_withdrawn"


def test_expired_job_loses_access_and_keeps_name_and_history(team, node):
    council_id = team.root.councils.create(WILDCARD_CHARTER).council
    link = team.root.members.invite(name="ci", uses=2, key_lifetime_ms=4_000).link
    [job] = join_jobs(node, link, "job")
    job.councils.trust(council_id)
    proposal_digest = job.propose("Deploy", {}).digest
    team.root.sync()

    wait_until(lambda: not team.root.trust.get_policy().is_member(job.key))
    assert not can_post(job)
    with pytest.raises(Refused) as raised:
        job.join(link.text())
    assert raised.value.kind == "key_expired"
    assert team.root.lookup.get_name(job.key) == "ci-1"
    assert (
        proposal_digest
        in InProcessCli(team.root.directory).run_text("proposals", "--all", "--json").stdout
    )


def test_key_lifetime_without_uses_is_refused(team):
    error = InProcessCli(team.root.directory)("invite", "--key-expires", "1h", code=2)["error"]
    assert "`uses`" in error["message"]


def test_manual_example_runs_parallel_jobs(team, tmp_path, monkeypatch):
    [job_script] = read_blocks("docs/membership.md", "bash")
    [documented_output] = read_blocks("docs/membership.md", "console")
    monkeypatch.setenv("VERA_INVITE", team.root.members.invite(name="ci", uses=20).link.text())
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(run_script, [job_script] * 3, [tmp_path] * 3))
    assert find_missing_lines(documented_output, outputs[0]) == []
    team.root.sync()
    assert {message.name for message in team.root.inbox().messages} == {"ci-1", "ci-2", "ci-3"}
