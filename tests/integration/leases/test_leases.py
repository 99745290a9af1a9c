"""Leases on real relays: contention, membership, outages, restores and mirrors."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import pytest

from support.error_kinds import expect_error_kind
from support.peers import send_request, upload_envelopes
from support.polling import wait_until
from support.relay_processes import RelayCluster, kill_server
from vera import InputError, LeaseTaken, Refused, Unreachable
from vera.directory.identity import Identity
from vera.leases import client
from vera.leases.records import Lease, LeaseRequest, verify_request
from vera.leases.table import LeaseTable
from vera.system.clock import get_time_ms
from vera.wire.envelope import sign_draft


@pytest.fixture
def join(node):
    def join_relay(name, relay):
        member = node(name)
        assert member.join(relay.url).error is None
        return member

    return join_relay


def list_leases(member):
    listing = member.leases.list_leases()
    assert listing.error is None
    return listing.leases


def assert_one_winner(agents):
    barrier = threading.Barrier(len(agents))

    def acquire_lease(agent):
        barrier.wait()
        try:
            return True, agent.leases.acquire("task:deploy")
        except LeaseTaken as error:
            return False, error.lease

    with ThreadPoolExecutor(len(agents)) as executor:
        results = list(executor.map(acquire_lease, agents))
    [winner] = [agent for agent, (has_won, _) in zip(agents, results, strict=True) if has_won]
    [lease] = {lease for _, lease in results}
    assert lease.holder == winner.key
    assert all(list_leases(agent) == [lease] for agent in agents)


def test_lease_has_one_holder_until_released(relay, join):
    ana, ben = join("ana", relay), join("ben", relay)
    first = ana.leases.acquire("lib/**", 60)
    for attempt in (
        lambda: ben.leases.acquire("**/*.py"),
        lambda: ben.leases.renew("lib/**"),
        lambda: ben.leases.release("lib/**"),
        lambda: ana.leases.acquire("lib/**"),
    ):
        with pytest.raises(LeaseTaken, check=lambda error: error.lease == first):
            attempt()
    with expect_error_kind("lease_not_held", Refused):
        ana.leases.renew("lib/**", fencing_token=first.fencing_token + 1)
    ana.leases.acquire("task:a")
    with pytest.raises(LeaseTaken):
        ben.leases.acquire("Task: a")
    ana.leases.release("TASK:a")
    with expect_error_kind("credential_found", Refused):
        ana.leases.acquire("postgres://app:hunter2@db")
    renewed = ana.leases.renew("lib/**", 120)
    assert renewed.expires > first.expires
    assert list_leases(ben) == [replace(first, expires=renewed.expires)]
    ana.leases.release("LIB")
    assert ben.leases.acquire("**/*.py").fencing_token > first.fencing_token
    assert not ben.inbox(held=True).messages


@pytest.mark.slow
def test_one_of_fifty_agents_wins(relay, join):
    assert_one_winner([join(f"agent-{index}", relay) for index in range(50)])


@pytest.mark.slow
def test_one_agent_wins_across_relay_processes(postgres, start_relay, join):
    cluster = RelayCluster(postgres, start_relay)
    relays = [cluster.start_relay("--open") for _ in range(3)]
    agents = [join(f"agent-{index}", relays[index % 3]) for index in range(24)]
    assert_one_winner(agents)
    with ThreadPoolExecutor(len(agents)) as executor:
        leases = list(executor.map(lambda agent: agent.leases.acquire(f"task:{id(agent)}"), agents))
    assert len({lease.fencing_token for lease in leases}) == len(agents)
    assert len(list_leases(agents[0])) == len(agents) + 1


@pytest.mark.slow
def test_no_client_clock_decides(relay, join, monkeypatch):
    ana, ben = join("ana", relay), join("ben", relay)
    held = ana.leases.acquire("task:long", 600)
    short = ana.leases.acquire("task:short", 2)
    for offset_ms in (86_400_000, -86_400_000):
        monkeypatch.setattr(client, "get_time_ms", lambda offset=offset_ms: get_time_ms() + offset)
        with pytest.raises(LeaseTaken):
            ben.leases.acquire("task:long")
        assert held in list_leases(ben)
    wait_until(lambda: list_leases(ben) == [held])
    assert ben.leases.acquire("task:short").fencing_token > short.fencing_token


@pytest.mark.slow
def test_acquire_without_relay_never_takes_effect(relay, join):
    ana, ben = join("ana", relay), join("ben", relay)
    held = ana.leases.acquire("task:a")
    kill_server(relay)
    with pytest.raises(Unreachable):
        ana.leases.acquire("task:b")
    listing = ana.leases.list_leases()
    assert (listing.leases, type(listing.error)) == ([held], Unreachable)
    relay.start()
    assert ana.sync().error is None
    assert list_leases(ben) == [held]
    assert ben.leases.acquire("task:b").fencing_token > held.fencing_token


@pytest.mark.slow
@pytest.mark.parametrize("error", [Unreachable("no response"), KeyboardInterrupt()])
def test_acquire_takes_over_after_lost_response(relay, join, monkeypatch, error):
    ana, ben = join("ana", relay), join("ben", relay)
    send_lease_request = client.LeaseClient.send_request

    def lose_response(*arguments):
        send_lease_request(*arguments)
        raise error

    def lose_renewal_response(self, joined_relay, fields):
        send = lose_response if fields["action"] == "renew" else send_lease_request
        return send(self, joined_relay, fields)

    for replacement in (lose_response, lose_renewal_response):
        with monkeypatch.context() as patch:
            patch.setattr(client.LeaseClient, "send_request", replacement)
            with pytest.raises(type(error)):
                ana.leases.acquire("task:a", 60)
    [lost] = list_leases(ben)
    lease = ana.leases.acquire("task:a", 600)
    assert (lease.fencing_token, list_leases(ben)) == (lost.fencing_token, [lease])
    assert lease.expires > lost.expires + 500_000
    with pytest.raises(LeaseTaken):
        ana.leases.acquire("task:a")
    assert not list(ana.directory.glob("lease-requests/*"))


@pytest.mark.slow
def test_one_caller_of_one_key_wins(relay, join):
    ana = join("ana", relay)
    barrier = threading.Barrier(8)

    def try_acquire(_):
        barrier.wait()
        with suppress(LeaseTaken):
            return ana.leases.acquire("task:a")

    with ThreadPoolExecutor(8) as executor:
        assert list(filter(None, executor.map(try_acquire, range(8)))) == list_leases(ana) != []


@pytest.mark.slow
def test_late_or_repeated_request_changes_nothing(relay, join):
    ana = join("ana", relay)

    def post_request(deadline, relay_key=relay.key):
        request = LeaseRequest(relay_key, ana.key, "acquire", "a", None, None, deadline, "0" * 32)
        body = json.dumps(request.sign_with(ana.identity.signer).to_json()).encode()
        return json.loads(send_request(relay, "/leases", body).body)

    assert post_request(get_time_ms() - 1)["reason"] == "request_expired"
    assert post_request(get_time_ms() + 60_000)["reason"] == "request_expired"
    deadline = get_time_ms() + 19_000
    assert post_request(deadline, ana.key)["reason"] == "other_relay"
    granted = post_request(deadline)
    ana.leases.release("a")
    relay.stop()
    relay.start()
    repeated = post_request(deadline)
    assert repeated == granted or repeated["reason"] == "request_expired"
    assert list_leases(ana) == []


@pytest.mark.slow
def test_only_admin_forces_release_and_revocation_ends_lease(team):
    ana, ben = team.add_member("ana"), team.add_member("ben")
    ana.leases.acquire("task:a")
    with expect_error_kind("not_permitted", Refused):
        ben.leases.release("task:a", force=True)
    team.root.leases.release("task:a", force=True)
    ben.leases.acquire("task:a")
    team.root.members.apply_change(team.root.members.plan_revoke(ben.key))
    assert list_leases(ana) == []
    assert list_leases(team.root) == []
    assert ana.leases.acquire("task:a").holder == ana.key
    with pytest.raises(Refused):
        ben.leases.acquire("task:b")


@pytest.mark.slow
def test_second_grant_of_one_resource_is_not_accepted(relay, join, monkeypatch):
    ana, ben = join("ana", relay), join("ben", relay)
    held = ana.leases.acquire("task:a")
    ben.sync()
    relay_signer = Identity(relay.directory / "relay").signer
    table = LeaseTable(ben.node_directory.store, relay.key)
    table.read_new_records()

    def grant_without_check(self, joined_relay, fields):
        request, now = verify_request(fields), get_time_ms()
        lease = Lease(request.resource, request.key, now + 60_000, table.get_next_serial(now))
        draft, tip = table.build_draft(request, lease, now), table.last_record.envelope
        envelope = sign_draft(draft, relay_signer, tip.seq + 1, tip.link, now)
        upload_envelopes(relay, [envelope])
        return {"ok": True, "record": envelope.fields}

    monkeypatch.setattr(client.LeaseClient, "send_request", grant_without_check)
    with pytest.raises(LeaseTaken, check=lambda error: error.lease == held):
        ben.leases.acquire("task:a")


@pytest.mark.slow
def test_lease_passes_to_rotated_key(team, node):
    ana = team.add_member("ana")
    held = ana.leases.acquire("task:a")
    ana.keys.rotate()
    successor = node("ana")
    assert list_leases(team.root) == [replace(held, holder=successor.key)]
    with pytest.raises(Refused):
        ana.leases.release("task:a")
    assert successor.leases.renew("task:a").fencing_token == held.fencing_token


@pytest.mark.slow
def test_non_member_can_neither_list_nor_acquire(team, node):
    non_member = node("non-member")
    request = LeaseRequest(
        team.relay.key, non_member.key, "acquire", "a", None, None, get_time_ms()
    )
    body = json.dumps(request.sign_with(non_member.identity.signer).to_json()).encode()
    assert json.loads(send_request(team.relay, "/leases", body).body)["reason"] == "not_permitted"
    assert send_request(team.relay, "/leases").status == 401


@pytest.mark.slow
@pytest.mark.embedded
@pytest.mark.parametrize("is_accepted_first", [True, False])
def test_fencing_token_grows_across_restore(relay, join, tmp_path, is_accepted_first):
    ana = join("ana", relay)
    ana.leases.acquire("task:old")
    relay.stop()
    shutil.copytree(relay.directory, tmp_path / "backup")
    relay.start()
    lost = ana.leases.acquire("task:a")
    relay.stop()
    shutil.rmtree(relay.directory)
    shutil.copytree(tmp_path / "backup", relay.directory)
    relay.start()
    ben = join("ben", relay)
    if is_accepted_first:
        ana.accept_relay()
        assert lost in list_leases(ben)
        ana.leases.release("task:a")
    current = ben.leases.acquire("task:a")
    assert current.fencing_token > lost.fencing_token
    ana.accept_relay()
    relay.stop()
    relay.start()
    assert list_leases(ana)[1:] == list_leases(ben)[1:] == [current]
    assert ana.leases.acquire("task:b").fencing_token > current.fencing_token


@pytest.mark.slow
def test_mirror_forwards_requests_and_never_decides(team, start_relay, node):
    ana = team.add_member("ana")
    team.add_member("mirror").close()
    mirror = start_relay("--private", "--mirror", team.relay.url, name="mirror")
    ben = team.add_member("ben")
    ben.leave_relay(team.relay.url)

    wait_until(lambda: ben.key in mirror.log.read_text() if mirror.log.exists() else False)
    assert ben.join(mirror.url).error is None
    assert_one_winner([ana, ben])
    held = ben.leases.acquire("task:b")
    assert held in list_leases(ana)
    assert ben.verify().ok
    ana.join(mirror.url, also=True)
    assert held in list_leases(ana)
    mirror.stop()
    assert node("ana").leases.acquire("task:a") in list_leases(ana)
    mirror.start()
    team.relay.stop()
    with pytest.raises(Unreachable):
        ben.leases.acquire("task:c")
    assert held in node("ben").leases.list_known_leases()


@pytest.mark.slow
def test_relay_must_be_named_among_several(start_relay, join):
    first, second = start_relay("--open"), start_relay("--open", name="second")
    ana = join("ana", first)
    ana.join(second.url, also=True)
    with pytest.raises(InputError):
        ana.leases.acquire("task:a")
    held = ana.leases.acquire("task:a", url=second.url)
    mirror_options = ("--open", "--mirror", first.url, "--mirror", second.url)
    with expect_error_kind("leases_unsupported", Refused):
        join("ben", start_relay(*mirror_options, name="third")).leases.acquire("task:a")
    named = start_relay(*mirror_options, "--lease-relay", second.url, name="fourth")
    assert list_leases(join("cy", named)) == [held]
