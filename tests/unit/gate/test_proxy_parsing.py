"""The proxy's codec, shapes, settings and remote server options."""

import pytest

from vera import InputError
from vera.gate.call_context import build_call_context
from vera.policy.config import GateConfig, read_proxy_config
from vera.policy.evaluation import evaluate_call
from vera.policy.model import ToolCall
from vera.policy.proxy_settings import NamePatterns, ToolPin
from vera_tools.gate.config_file import update_pins
from vera_tools.gate.jsonrpc import (
    LineSplitter,
    RpcError,
    decode_payload,
    encode_payload,
    require_portable,
)
from vera_tools.gate.remote_server import parse_remote_server
from vera_tools.gate.shapes import read_params, reject_case_variants

COUNCIL_TOML = f'council = "{"0" * 64}"\n'
PIN_TOML = f'{{ sha256 = "{"1" * 64}", rule = "deploy" }}'
URL = "https://mcp.example.com/mcp"
SECRET = "s3cret/value"
SCHEMA = {"properties": {"path": {}, "edits": {"items": {"properties": {"old": {}}}}, "env": {}}}


@pytest.mark.parametrize(
    "payload",
    [
        b'{"a":[123456789012345678901234567890,{},[],null,true],"b":"x"}',
        b"[0.12345678901234567890123,18446744073709551616]",
        b"[1e999,NaN]",
        b"[" * 500 + b"]" * 500,
    ],
)
def test_payload_is_encoded_as_it_was_read(payload):
    assert encode_payload(decode_payload(payload)) == payload


@pytest.mark.parametrize("payload", [b'"\\ud83d"', b'"\xff"', b"NaN", b"1e999"])
def test_value_on_which_parsers_disagree_is_not_portable(payload):
    require_portable(decode_payload(b"[123456789012345678901234567890]"))
    with pytest.raises(RpcError):
        require_portable(decode_payload(payload))


def test_only_oversized_line_is_lost():
    splitter = LineSplitter(4)
    chunks = [b"ab", b"c\n12345", b"6\nd\n"]
    assert [line for chunk in chunks for line in splitter.split_chunk(chunk)] == [
        b"abc",
        None,
        b"d",
    ]


def test_undefined_parameters_are_dropped():
    meta = {"PROGRESSTOKEN": 1, "example.com/key": 2}
    params = {"name": "look", "Name": "write", "name!": "write", "_meta": meta}
    assert read_params("tools/call", params) == ({"name": "look"}, {"example.com/key": 2})


@pytest.mark.parametrize("params", [None, [], {"name": 1}, {"name": "a", "arguments": []}])
def test_malformed_parameters_are_rejected(params):
    with pytest.raises(RpcError, match="missing or invalid"):
        read_params("tools/call", params)


@pytest.mark.parametrize("arguments", [{"Path": 1}, {"x": 1, "X": 2}, {"edits": [{"OLD": 1}]}])
def test_case_variant_of_an_argument_is_rejected(arguments):
    reject_case_variants({"path": 1, "x": 1, "env": {"proxy": 1, "PROXY": 2}}, SCHEMA)
    with pytest.raises(RpcError, match="only in case"):
        reject_case_variants(arguments, SCHEMA)


@pytest.mark.parametrize(
    ("uri", "expected"),
    [
        ("file:///srv/a/b..c", True),
        ("db://x?table=a", True),
        ("db://xytable=a", False),
        ("file:///etc/passwd", False),
        ("file:///srv/../etc", False),
        ("file:///srv/%2e%2E%2fetc", False),
        ("file:///srv/%252e%252e/etc", False),
        ("file:///srv/..\\etc", False),
        ("file:///srv/.\t./etc", False),
    ],
)
def test_pattern_matches_only_below_its_prefix(uri, expected):
    assert NamePatterns(["file:///srv/*", "db://x?table=*"]).matches_name(uri) == expected


@pytest.mark.parametrize(
    "toml",
    [
        '[tools]\n[server_requests]\nsamplng = "allow"',
        "[tools]\n[server_requests]\nroots = true",
        'origins = ["https://example.com/"]\n[tools]',
        '[tools]\n[pins]\na = { sha256 = "1", rule = "deploy" }',
    ],
)
def test_invalid_setting_is_rejected(toml):
    with pytest.raises(InputError):
        GateConfig.from_toml(COUNCIL_TOML + toml)


def test_changed_tool_is_never_allowed_or_less_guarded():
    tables = '[tools]\na = "allow"\nb = { rule = "strict" }\n'
    tables += '[[policy.rules]]\ntool = "c"\ndecision = "allow"\n[pins]\n'
    tables += "".join(f"{name} = {PIN_TOML}\n" for name in "abc")
    config = GateConfig.from_toml(COUNCIL_TOML + tables)
    policy = config.guard_changed_tools("abc").policy
    a, b, c = (evaluate_call(policy, ToolCall(name, {})) for name in "abc")
    assert (a.council_rule, b.council_rule, c.name) == ("deploy", "strict", "deny")
    assert evaluate_call(config.policy, ToolCall("a", {})).name == "allow"


def test_updating_pins_keeps_comments():
    original = f'{COUNCIL_TOML}[tools]\na = "allow"  # why\n[pins]\na = {PIN_TOML}  # who\n'
    updated = update_pins(original, {"a": ToolPin("2" * 64, "deploy")})
    assert updated == original.replace("1" * 64, "2" * 64)


@pytest.mark.parametrize(
    ("url", "options", "expected_message"),
    [
        (f"https://me:{SECRET.replace('/', '')}@example.com", {}, "login"),
        (f"{URL}?api_key={SECRET}", {}, "credential"),
        ("ftp://example.com", {}, "must be an http"),
        ("http://example.com", {"bearer_variable": "TOKEN"}, "unencrypted"),
        (URL, {"bearer_variable": SECRET}, "not set"),
        (URL, {"headers": [f"X-Api-Key={SECRET}"]}, "credential"),
        (URL, {"headers": [f"Authorization: {SECRET}"]}, "name and ="),
        (URL, {"header_variables": ["Host=TOKEN"]}, "sets itself"),
    ],
)
def test_unsafe_remote_server_is_rejected(url, options, expected_message):
    defaults = {"headers": [], "header_variables": [], "bearer_variable": None}
    with pytest.raises(InputError, match=expected_message) as raised:
        parse_remote_server(url, environment={"TOKEN": SECRET}, **(defaults | options))
    assert "s3cret" not in str(raised.value)


def test_remote_server_reveals_only_public_headers():
    server = parse_remote_server(URL, ["X-Project=web"], [], "TOKEN", {"TOKEN": SECRET})
    assert server.describe_upstream() == {"url": URL, "headers": {"x-project": "web"}}
    assert SECRET not in repr(server)


@pytest.mark.parametrize("slash", [b"/", rb"\/", rb"\\\/", rb"\u002F", rb"\\u002f", b"%2F"])
def test_escaped_credential_is_redacted(slash):
    server = parse_remote_server(URL, [], [], "TOKEN", {"TOKEN": SECRET})
    payload = b'["s3cret%bvalue", "s3cret-value"]' % slash
    assert server.redact_secrets(payload) == b'["[redacted]", "s3cret-value"]'


@pytest.mark.parametrize("policy_toml", ["", "[policy]"])
@pytest.mark.parametrize("tool", ["read_file", "write_file", "look"])
def test_allowed_tool_cannot_name_a_protected_path(tmp_path, policy_toml, tool):
    toml = f'{COUNCIL_TOML}[tools]\n{tool} = "allow"\n{policy_toml}'
    policy = read_proxy_config(toml, "gate.toml").policy
    context = build_call_context(str(tmp_path), protected_paths=[tmp_path / "gate.toml"])
    calls = [ToolCall(tool, {"path": path}, context) for path in ("gate.toml", "other.toml")]
    assert [evaluate_call(policy, call).name for call in calls] == ["deny", "allow"]
