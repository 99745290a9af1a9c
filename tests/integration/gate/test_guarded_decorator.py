"""A guarded function receives the approved arguments, and cannot use another's approval."""

import asyncio
import functools
import json
import threading
from enum import StrEnum

import pytest

from support.manual import read_blocks
from support.polling import wait_until
from vera import AwaitingAssent, Denied, InputError, guarded
from vera.gate.enforcer_store import LogEnforcerStore


class Color(StrEnum):
    RED = "red"


def drop_table(table):
    return table


def bind_database(database):
    return functools.wraps(drop_table)(lambda table: database)


async def raise_key_error():
    raise KeyError


@pytest.fixture
def guard(shared_ops):
    """`guarded`, with the shared council's settings."""
    return functools.partial(
        guarded, shared_ops.gate, council=shared_ops.id, rule="deploy", wait_seconds=0
    )


@pytest.fixture
def approve_call(shared_ops):
    """Calls a guarded function, approves its proposal, and returns the proposal's digest."""

    def approve(function, *args, **kwargs):
        with pytest.raises(AwaitingAssent) as raised:
            function(*args, **kwargs)
        shared_ops.approve_proposal(raised.value.proposal)
        return raised.value.proposal

    return approve


def test_approval_is_bound_to_arguments_with_defaults_applied(guard, approve_call):
    calls = []

    @guard(name="deploy")
    def deploy(hosts, force=False):
        calls.append((hosts, force))
        return len(hosts)

    approve_call(deploy, ["a"])
    approve_call(deploy, ["a"], force=True)
    assert deploy(hosts=["a"], force=False) == 1
    assert calls == [(["a"], False)]


def test_exception_is_recorded_as_failed(guard, approve_call, gate):
    invert = guard(name="invert")(lambda number: 1 / number)
    proposal = approve_call(invert, 0)
    with pytest.raises(ZeroDivisionError):
        invert(0)
    assert gate.list_outcomes(proposal) == ["failed"]


def test_coroutine_function_runs_after_approval(guard, approve_call):
    @guard(name="restart host")
    async def restart(host):
        return host

    approve_call(lambda: asyncio.run(restart("a")))
    assert asyncio.run(restart("a")) == "a"


def test_returned_coroutine_determines_outcome(guard, approve_call, gate):
    create_coroutine = guard(name="create coroutine")(lambda: raise_key_error())
    proposal = approve_call(create_coroutine)
    with pytest.raises(KeyError):
        asyncio.run(create_coroutine())
    assert gate.list_outcomes(proposal) == ["failed"]


def test_non_json_argument_is_rejected(guard):
    with pytest.raises(InputError, match="JSON"):
        guard(name="drop")(drop_table)(object())


def test_generator_function_is_rejected(guard):
    def generate_rows():
        yield

    with pytest.raises(InputError, match="generator"):
        guard(name="rows")(generate_rows)


def test_function_receives_the_json_that_voters_saw(shared_ops, guard, approve_call):
    value = {"z": [2.0, -0.0, 2**53 - 1, 1e21, 5e-324, 0.1, None], "a": "é\0\r\n😀", "": {}}
    encode = guard(name="encode")(lambda value: json.dumps(value))
    decision = shared_ops.ana.tally(approve_call(encode, value))
    approved_value = shared_ops.ana.councils.action(decision)["value"]["arguments"]["value"]
    assert encode(value) == json.dumps(approved_value)


def test_function_receives_original_python_types(guard, approve_call):
    echo = guard(name="echo")(lambda *values: values)
    approve_call(echo, (1, 2), Color.RED)
    pair, color = echo((1, 2), Color.RED)
    assert pair == (1, 2)
    assert color is Color.RED


def test_lambda_and_bound_method_need_names(guard, shared_ops):
    assert guard()(drop_table).__name__ == "drop_table"
    with pytest.raises(InputError, match="no unique name"):
        guard()(lambda table: table)
    with pytest.raises(InputError, match="no unique name"):
        guard()(shared_ops.approve_proposal)


def test_named_closures_share_no_approval(guard, approve_call):
    def build_closure(database):
        return guard(name=database)(lambda table: f"{database}.{table}")

    drop_staging = build_closure("staging")
    drop_production = build_closure("production")
    approve_call(drop_staging, "users")
    with pytest.raises(AwaitingAssent):
        drop_production("users")
    assert drop_staging("users") == "staging.users"


def test_wrappers_with_their_own_code_share_no_approval(guard, approve_call):
    @guard()
    @functools.wraps(drop_table)
    def drop_staging(table):
        return "staging"

    @guard()
    @functools.wraps(drop_table)
    def drop_production(table):
        return "production"

    approve_call(drop_staging, "users")
    with pytest.raises(AwaitingAssent):
        drop_production("users")
    assert drop_staging("users") == "staging"


def test_wrappers_that_capture_different_values_share_no_approval(guard, approve_call):
    drop_staging = guard()(bind_database("staging"))
    drop_production = guard()(bind_database("production"))
    approve_call(drop_staging, "users")
    with pytest.raises(AwaitingAssent):
        drop_production("users")
    assert drop_staging("users") == "staging"


def test_indistinguishable_wrappers_need_names(guard):
    first_wrapper = guard()(bind_database(object()))
    with pytest.raises(InputError, match="two wrappers of drop_table"):
        guard()(bind_database(object()))
    assert guard(name="second")(bind_database(object())) is not first_wrapper


def test_cancelling_task_ends_wait_for_votes(shared_ops, guard, approve_call):
    def find_proposals():
        decisions = shared_ops.ana.proposals()
        return [decision for decision in decisions if decision.proposal.title.endswith("slow_call")]

    async def cancel_after_proposal():
        task = asyncio.create_task(guard(name="slow_call", wait_seconds=3600)(raise_key_error)())
        await asyncio.to_thread(wait_until, find_proposals)
        task.cancel()
        await task

    # `asyncio.run` joins the waiting thread, so it blocks for an hour unless the wait ends.
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(cancel_after_proposal())
    [decision] = find_proposals()
    assert approve_call(guard(name="slow_call")(lambda: None)) == decision.proposal.digest


def test_task_cancelled_while_its_receipt_is_published_does_not_run(
    guard, approve_call, gate, monkeypatch
):
    effects = []
    publish_started = threading.Event()
    publish_allowed = threading.Event()
    publish_record = LogEnforcerStore.publish_record

    @guard(name="restart")
    async def restart():
        effects.append("restarted")

    def publish_after_event(store, digest):
        if digest != proposal:
            publish_started.set()
            publish_allowed.wait(60)
        publish_record(store, digest)

    async def cancel_call():
        task = asyncio.create_task(restart())
        await asyncio.to_thread(publish_started.wait, 60)
        task.cancel()
        await asyncio.wait([task])
        publish_allowed.set()

    proposal = approve_call(lambda: asyncio.run(restart()))
    monkeypatch.setattr(LogEnforcerStore, "publish_record", publish_after_event)
    asyncio.run(cancel_call())
    wait_until(lambda: gate.recount_trail(proposal)["executed"] == [])
    assert effects == []
    asyncio.run(restart())
    assert effects == ["restarted"]


def test_nested_function_needs_a_name_only_if_instances_can_differ(guard, tmp_path):
    def capture_nothing(table, database="staging"): ...

    def capture_path():
        return tmp_path

    guard()(capture_nothing)
    with pytest.raises(InputError, match="no unique name"):
        guard(exclude=["database"])(capture_nothing)
    with pytest.raises(InputError, match="no unique name"):
        guard()(capture_path)


def test_excluded_parameter_is_passed_but_not_shown(shared_ops, guard, approve_call):
    connection = object()
    function = guard(name="exclude", exclude=["connection"])(lambda connection, table: connection)
    decision = shared_ops.ana.tally(approve_call(function, connection, "users"))
    assert shared_ops.ana.councils.action(decision)["value"]["arguments"] == {"table": "users"}
    assert function(connection, "users") is connection


def test_unbound_method_must_exclude_self(guard):
    def drop_rows(self, table): ...

    with pytest.raises(InputError, match="`self`"):
        guard(name="method")(drop_rows)
    guard(name="method", exclude=["self"])(drop_rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": None}, "needs both"),
        ({"council": None}, "needs both"),
        ({"config": "gate.toml"}, "not both"),
        ({"council": None, "rule": None, "config": "absent.toml"}, "cannot read .* absent.toml"),
        ({"exclude": ["tabel"]}, "'tabel', which is not a parameter"),
    ],
)
def test_invalid_options_are_rejected(guard, options, message):
    with pytest.raises(InputError, match=message):
        guard(**options)(drop_table)


def test_decorator_without_arguments_is_rejected():
    with pytest.raises(InputError, match="must be a Node"):
        guarded(drop_table)


def test_allowed_call_needs_no_relay(node, tmp_path):
    path = tmp_path / "gate.toml"
    text = f'council = "{"a" * 64}"\r\n[tools]\r\ndrop_table = "allow"'
    path.write_text(text, encoding="utf-8-sig")
    assert guarded(node(), config=path)(drop_table)("users") == "users"


def test_configuration_requires_approval_and_denies_unlisted_tool(
    shared_ops, approve_call, tmp_path
):
    path = tmp_path / "gate.toml"
    tools = '[tools]\nlisted = { rule = "deploy" }'
    path.write_text(f'council = "{shared_ops.id}"\nwait_seconds = 0\n{tools}')
    listed_function = guarded(shared_ops.gate, config=path, name="listed")(drop_table)
    approve_call(listed_function, "users")
    assert listed_function("users") == "users"
    with pytest.raises(Denied, match="tool_not_listed"):
        guarded(shared_ops.gate, config=path)(drop_table)("users")


def query(sql):
    return sql


def write_documented_policy(path, council_id, mode="enforce"):
    [text] = read_blocks("docs/frameworks.md", "toml")
    text = text.replace('"ID"', f'"{council_id}"').replace('"enforce"', f'"{mode}"')
    path.write_text(text)
    return path


@pytest.mark.slow
def test_policy_decides_by_arguments(shared_ops, approve_call, tmp_path):
    path = write_documented_policy(tmp_path / "gate.toml", shared_ops.id)
    function = guarded(shared_ops.gate, config=path, wait_seconds=0)(query)
    assert function("SELECT 1") == "SELECT 1"
    approve_call(function, "SELECT 1; DROP TABLE users")
    assert function("SELECT 1; DROP TABLE users") == "SELECT 1; DROP TABLE users"


def test_observe_mode_runs_and_records_an_async_call(node, tmp_path):
    gate_node = node()
    path = write_documented_policy(tmp_path / "gate.toml", "a" * 64, "observe")

    @guarded(gate_node, config=path, name="query")
    async def run_query(sql):
        return sql

    assert asyncio.run(run_query("DROP TABLE users")) == "DROP TABLE users"
    [record] = gate_node.activity.list_calls().calls
    assert (record.policy_decision, record.decision) == ("require_approval", "observed")


@pytest.mark.slow
def test_default_pack_protects_the_policy_file(shared_ops, tmp_path):
    path = tmp_path / "gate.toml"
    policy = '[policy]\npacks = ["default"]\nunmatched = "allow"\ncouncil_rule = "deploy"'
    path.write_text(f'council = "{shared_ops.id}"\n{policy}')
    write_file = guarded(shared_ops.gate, config=path, name="write")(lambda path: "called")
    assert write_file(tmp_path / "notes.txt") == "called"
    with pytest.raises(Denied, match="policy_denied"):
        write_file(path)
