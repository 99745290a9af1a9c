from itertools import permutations

import pytest

from support.policies import decide_line, decide_tool, load_policy
from vera.errors import InputError
from vera.policy.config import read_call_policy
from vera.policy.evaluation import can_permit_tool, list_approval_requirements
from vera.policy.model import Allow, Deny, RequireApproval


def format_rule(*lines, decision="require_approval"):
    return "\n".join(["[[policy.rules]]", *lines, f'decision = "{decision}"', ""])


def load_gate_policy(*rules):
    return load_policy("".join(rules), for_hook=False)


PRODUCTION_RULE = format_rule(
    'name = "production"',
    'command = ["kubectl", ["apply", "delete"]]',
    'options = { "--context" = "prod*" }',
    'council_rule = "two-people"',
)
APPROVALS = {
    "production": (
        PRODUCTION_RULE,
        [
            "kubectl --context prod-eu delete ns web",
            "kubectl apply -f a --context=prod",
            "kubectl --context $C delete ns web",
            "kubectl delete ns web $FLAGS",
        ],
        [
            "kubectl --context prod get pods",
            "kubectl --context staging delete ns web",
            "kubectl --context dev-$C delete ns web",
        ],
    ),
    "force push": (
        format_rule(
            'command = ["git", "push"]', 'options = { "--force" = true }', 'operands = "main"'
        ),
        [
            "git push -f origin main",
            "git push origin +HEAD:refs/heads/main",
            "git push -f",
            "git push -uf --all",
        ],
        ["git push origin main", "git push -f origin feature", "git push -f origin main:feature"],
    ),
    "workflows": (
        format_rule('path = ".github/workflows"', 'access = "write"'),
        [
            "echo > .github/workflows/ci.yml",
            "cd .github && sed -i s/a/b/ workflows/ci.yml",
            "rm -r .github",
            "tee $F",
            "git rm .github/workflows/ci.yml",
            "cp -r /tmp/x/.github .",
            "git apply <<E\n--- a/.github/workflows/a\n+++ /dev/null\nE",
            "find . -name '*.yml' -delete",
        ],
        [
            "cat .github/workflows/ci.yml",
            "echo > .github/CODEOWNERS",
            "echo > .github/workflows.md",
            "find src -delete",
        ],
    ),
    "recursive deletion": (
        format_rule('command = "rm"', 'options = { "-r" = true }', 'location = "outside"'),
        ["rm -rf /srv", "rm --recursive ~/x", "rm -fR ..", "rm -rf $X"],
        ["rm -rf build", "rm /srv/x", "rm -rf /tmp/x"],
    ),
    "url": (
        format_rule('url = "https://*.prod.example.com/admin/*"'),
        [
            "curl https://API.prod.example.com./admin/x",
            "curl https://a.prod.example.com/x/../%61dmin/y",
        ],
        [
            "curl https://example.org/.prod.example.com/admin/x",
            "curl https://a.prod.example.com@example.org/admin/x",
        ],
    ),
    "variable": (
        format_rule('command = "aws"', 'variables = { AWS_PROFILE = "prod*" }'),
        [
            "AWS_PROFILE=prod aws s3 ls",
            "export AWS_PROFILE=prod; aws s3 ls",
            "env AWS_PROFILE=prod aws s3 ls",
        ],
        ["aws s3 ls", "AWS_PROFILE=prod ls; aws s3 ls"],
    ),
    "option group": (
        format_rule('options = { "-rf" = true }'),
        ["rm -fr a", "rm -r -f a"],
        ["rm -r a"],
    ),
    "url prefix": (
        format_rule('url = "example.com/admin/"'),
        ["curl example.com/admin/a"],
        ["curl example.com/administer"],
    ),
    "wrapper": (format_rule('via = "sudo"'), ["sudo ls", "doas sh -c ls"], ["ls", "ssh web ls"]),
    "exception": (
        format_rule('command = "helm"', 'unless = { options = { "--kube-context" = "dev" } }'),
        [
            "helm list",
            "helm list --kube-context $C",
            "helm --kube-context dev --kube-context prod list",
        ],
        ["helm list --kube-context dev"],
    ),
    "sql": (
        format_rule('sql_kind = "drop"'),
        [
            "psql -c 'drop table t'",
            "psql <<< 'DROP TABLE t'",
            'psql -c "$SQL"',
            "psql -c 'select 1' -f - < x",
        ],
        ["psql -c 'DELETE FROM t'", "echo 'DROP TABLE t'"],
    ),
}


@pytest.mark.parametrize(("rule", "matching", "other"), APPROVALS.values(), ids=APPROVALS)
def test_rule_stops_only_matching_lines(rule, matching, other):
    policy = load_policy(f"packs = []\n{rule}")
    stopped = [line for line in matching + other if decide_line(line, policy).name != "allow"]
    assert stopped == matching


@pytest.mark.parametrize(
    ("line", "is_allowed"),
    [
        ("kubectl --context prod get pods | /usr/bin/kubectl get ns", True),
        ("kubectl get pods; reboot", False),
        ("kubectl get $(reboot)", False),
        ("kubectl get pods > /etc/hosts", False),
        ("kubectl --unknown get delete ns web", False),
        ("kubectl $VERB pods", False),
        ("kubectl GET pods", False),
        ("./kubectl get pods", False),
        ("PATH=. kubectl get pods", False),
        ("export KUBECONFIG=x; kubectl get pods", False),
        ("NO_COLOR=1 kubectl get pods", True),
        ("k get pods", False),
    ],
)
def test_allow_rule_must_certainly_match_every_operation(line, is_allowed):
    policy = load_gate_policy(format_rule('command = ["kubectl", "get"]', decision="allow"))
    assert isinstance(decide_line(line, policy), Allow) is is_allowed


@pytest.mark.parametrize(
    ("condition", "allowed_values", "other_values"),
    [
        (
            '{ sql_kind = "read" }',
            ["SELECT 1", ["SELECT 1"]],
            ["SELECT 1; DROP TABLE t", "COPY t TO '/x'", "SET ROLE a", "?", 1, []],
        ),
        (
            '{ path = "docs" }',
            ["docs/a.md", "/home/user/project/docs"],
            ["docs/../a", "docs2", "/etc/docs/a", None],
        ),
        ('{ location = "inside" }', ["a"], ["../a", ["a", "/etc/a"]]),
        (
            '{ url = "https://example.com" }',
            ["https://example.com/a"],
            ["https://example.com\\@a.org"],
        ),
        ('["dev-*", "test"]', ["dev-1", "test"], ["prod", "Test", 1]),
        ("{ min = 1, max = 5 }", [1, 4.5], [0, 6, "3", True]),
        ("true", [True], [False, "true", 1]),
        ("3", [3], [4, "3"]),
    ],
)
def test_argument_condition(condition, allowed_values, other_values):
    rule = format_rule(
        'tool = "query*"', f"arguments = {{ value = {condition} }}", decision="allow"
    )
    policy = load_gate_policy(rule)
    values = allowed_values + other_values
    allowed = [
        item for item in values if decide_tool(policy, "query_db", value=item).name == "allow"
    ]
    assert allowed == allowed_values
    assert decide_tool(policy, "query_db") == Deny(None)
    assert decide_tool(policy, "other", value=allowed_values[0]) == Deny(None)


def test_dotted_argument_name_enters_objects():
    policy = load_policy(format_rule('arguments = { "changes.target" = "prod" }', decision="deny"))
    assert decide_tool(policy, "x", changes=[{"target": "dev"}, {"target": "prod"}]).name == "deny"
    assert decide_tool(policy, "x", changes=[{"target": "dev"}]).name == "allow"


def test_strictest_rule_wins_in_any_order():
    decisions = ("allow", "require_approval", "deny")
    for ordering in permutations(format_rule('tool = "x"', decision=name) for name in decisions):
        assert decide_tool(load_gate_policy(*ordering), "x").name == "deny"


def test_own_rule_replaces_council_rule_of_pack():
    decision = decide_line("kubectl --context prod delete ns web", load_policy(PRODUCTION_RULE))
    assert decision == RequireApproval("production", "two-people")


def test_line_keeps_council_rule_of_each_command():
    line = "terraform destroy; kubectl --context prod delete ns web"
    decision = decide_line(line, load_policy(PRODUCTION_RULE))
    assert (decision.council_rule, decision.other_council_rules) == ("two-people", ("deploy",))


@pytest.mark.parametrize(
    ("change", "line", "expected"),
    [
        ("enabled = false", "git push -f", "allow"),
        ('decision = "deny"', "git push -f", "deny"),
        ('decision = "deny"', "git push -f --dry-run", "allow"),
        ('unless = { operands = "origin|wip/*" }', "git push -f origin wip/a", "allow"),
        (
            'unless = { operands = "origin|wip/*" }',
            "git push -f origin wip/a main",
            "require_approval",
        ),
    ],
)
def test_pack_rule_is_changed_by_name(change, line, expected):
    policy = load_policy(f'[[policy.rules]]\nname = "git.force-push"\n{change}')
    assert decide_line(line, policy).name == expected


def test_declared_program_is_analyzed():
    programs = '[[policy.programs]]\nnames = ["with-role"]\nruns = "command"\nruns_after = 1'
    line = "with-role admin git push -f"
    assert decide_line(line).policy_rule != "git.force-push"
    assert decide_line(line, load_policy(programs)).policy_rule == "git.force-push"


def test_declared_shell_tool_is_parsed():
    assert decide_tool(load_policy(), "exec", command="reboot").name == "allow"
    policy = load_policy('shell_tools = ["exec"]')
    assert decide_tool(policy, "exec", command="reboot").policy_rule == "system.power"


def test_gate_has_no_packs_by_default():
    assert decide_line("ls", load_policy(for_hook=False)) == Deny(None)
    assert decide_line("ls", load_policy('packs = ["default"]', for_hook=False)).name == "allow"


def test_tools_table_combines_with_rules():
    text = '[tools]\nquery = "allow"\n' + format_rule('sql_kind = "write"')
    policy = read_call_policy(text, "gate.toml", for_hook=None)
    assert decide_tool(policy, "query", sql="SELECT 1") == Allow("query")
    assert decide_tool(policy, "query", sql="DROP TABLE t") == RequireApproval("rule 1", "deploy")
    assert decide_tool(policy, "other") == Deny(None)


def test_tool_is_listed_only_if_some_call_can_run():
    policy = load_gate_policy(
        'packs = ["git"]\n',
        format_rule('tool = "read_*"', decision="allow"),
        format_rule('tool = "read_secret"', decision="deny"),
        format_rule('tool = "query"', 'sql_kind = "write"', 'council_rule = "dba"'),
    )
    tools = ["read_file", "query", "read_secret", "other"]
    assert [tool for tool in tools if can_permit_tool(policy, tool)] == ["read_file", "query"]
    assert [item.council_rule for item in list_approval_requirements(policy, "query")] == ["dba"]
    assert list_approval_requirements(policy, "read_file") == []


@pytest.mark.parametrize(
    ("text", "location", "problem"),
    [
        ('mode = "watch"', "policy.mode", "not a valid choice"),
        ('packs = ["gti"]', "policy.packs[0]", "not a valid choice"),
        ('council_rule = "amend"', "policy.council_rule", "reserved"),
        (format_rule('comand = "rm"'), "policy.rules[0]", '"comand" is unknown'),
        (format_rule('command = "git push"'), "policy.rules[0].command", "not one word"),
        (format_rule('command = ["rm", "-rf"]'), "policy.rules[0].command[1]", "is an option"),
        (format_rule("command = []"), "policy.rules[0].command", "empty"),
        (
            format_rule("options = { force = true }"),
            "policy.rules[0].options.force",
            "starts with -",
        ),
        (format_rule('sql_kind = "select"'), "policy.rules[0].sql_kind", "not a valid choice"),
        (format_rule('tool = "x"', "unless = {}"), "policy.rules[0].unless", "empty"),
        (
            format_rule('tool = "x"', decision="ask"),
            "policy.rules[0].decision",
            "not a valid choice",
        ),
        ('[[policy.rules]]\ntool = "x"', "policy.rules[0]", "`decision` is missing"),
        (format_rule(), "policy.rules[0]", "needs a condition"),
        (format_rule("match_unknown = false"), "policy.rules[0]", "needs a condition"),
        (format_rule('name = "git.push"', 'tool = "x"'), "policy.rules[0]", "not a rule of"),
        (format_rule('url = "example.com"', decision="allow"), "policy.rules[0]", "what it allows"),
        (format_rule('path = "$HOME/x"'), "policy.rules[0].path", "has $"),
        (format_rule('url = "example.com/a?x=1"'), "policy.rules[0].url", "query"),
        (format_rule('tool = "Bash"'), "policy.rules[0].tool", "no tool named"),
        (format_rule("arguments.n = { min = 2, max = 1 }"), "arguments.n", "above"),
        (
            format_rule('name = "git.forcepush"'),
            "policy.rules[0]",
            "not a rule of the chosen packs",
        ),
        (format_rule('name = "a"', 'tool = "x"') * 2, "policy.rules[1].name", "two rules"),
        (format_rule('tool = "x"', 'council_rule = "a"', decision="deny"), "council_rule", "needs"),
        (format_rule('command = "a"', 'examples = ["b"]'), "examples[0]", "does not match"),
        (format_rule('command = "a"', 'counterexamples = ["a"]'), "counterexamples[0]", "matches"),
        (
            format_rule('command = "reboot"', 'examples = ["reboot"]', decision="allow"),
            "examples[0]",
            '"system.power" stops it',
        ),
        ('[[policy.programs]]\nnames = ["x"]\nruns = "it"', "policy.programs[0].runs", "choice"),
    ],
    ids=lambda value: value[-30:],
)
def test_mistake_is_refused_with_its_location(text, location, problem):
    with pytest.raises(InputError) as raised:
        load_policy(text)
    assert "policy.toml" in raised.value.message
    assert location in raised.value.message
    assert problem in raised.value.message
