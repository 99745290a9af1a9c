"""Builds call policies, and evaluates calls without running them."""

from functools import cache

from vera.policy.config import read_call_policy
from vera.policy.evaluation import evaluate_call
from vera.policy.examples import EXAMPLE_CONTEXT
from vera.policy.model import ToolCall
from vera.policy.operations import list_operations
from vera.policy.shell.programs import get_builtin_programs


@cache
def load_policy(toml_text="", for_hook=True):
    return read_call_policy(f"[policy]\n{toml_text}", "policy.toml", for_hook=for_hook)


def decide_line(line, policy=None, context=EXAMPLE_CONTEXT):
    return evaluate_call(policy or load_policy(), ToolCall("shell", {"command": line}, context))


def decide_tool(policy, tool, context=EXAMPLE_CONTEXT, **arguments):
    return evaluate_call(policy, ToolCall(tool, arguments, context))


def list_line_operations(line, context=EXAMPLE_CONTEXT):
    call = ToolCall("shell", {"command": line}, context)
    return list_operations(call, get_builtin_programs(), is_shell_tool=True)
