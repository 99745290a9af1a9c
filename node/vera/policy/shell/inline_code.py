"""Finds literal paths, shell lines and SQL in code such as the argument of `python -c`.

This catches direct uses only. Code can compute what it does, as a script in a file can.
"""

import ast
import re
import shlex
import warnings

from vera import limits
from vera.policy.shell.file_commands import Arguments
from vera.policy.shell.programs import Role
from vera.policy.unknown import UNKNOWN

_ROLES_BY_FUNCTION = {
    **dict.fromkeys(("system", "popen", "execSync", "shell_exec", "getoutput"), Role.SCRIPT),
    **dict.fromkeys(("rmtree", "rm", "rmSync", "rmdirSync", "unlink", "unlinkSync"), Role.DELETE),
    **dict.fromkeys(("rm_rf", "rename", "renameSync", "os.remove", "os.replace"), Role.DELETE),
    **dict.fromkeys(("writeFile", "writeFileSync", "appendFileSync", "File.write"), Role.WRITE),
    **dict.fromkeys(("write_text", "write_bytes"), Role.WRITE),
    **dict.fromkeys(("readFile", "readFileSync", "read_text", "read_bytes", "open"), Role.READ),
    **dict.fromkeys(("shutil.copy", "shutil.copyfile", "shutil.copytree"), Role.READ),
    "shutil.move": Role.DELETE,
}
# A call whose first argument is a literal, or else a literal or comment, which is skipped.
_CALL_OR_TEXT = re.compile(
    r"""(?<![\w.])([\w.]{1,60}+)\(\s*(?:"([^"\\\n]*+)"|'([^'\\\n]*+)')"""
    r"""|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|`(?:[^`\\]|\\.)*+`?|//[^\n]*+"""
)
_AWK_REDIRECTION = re.compile(r'print[^;}\n]{0,200}>\s*"(/[^"]*)"')
_DATABASE_DRIVER = re.compile(
    r"psycopg|asyncpg|mysql|sqlalchemy|pyodbc|snowflake|[\"']pg[\"']", re.IGNORECASE
)
_PATH_FUNCTIONS = ("Path", "expanduser", "abspath", "realpath", "resolve", "str", "text")


def list_code_arguments(code: str, program_name: str) -> Arguments:
    if program_name == "python":
        return _list_python_arguments(code)
    has_database = bool(_DATABASE_DRIVER.search(code))
    arguments = []
    for function, double_quoted, single_quoted in _CALL_OR_TEXT.findall(code):
        is_query = has_database and function.endswith((".query", ".execute"))
        role = Role.SQL if is_query else _get_role(function)
        if role:
            arguments.append((role, double_quoted or single_quoted))
    if program_name == "awk":
        arguments += [(Role.WRITE, path) for path in _AWK_REDIRECTION.findall(code)]
    return arguments


def _get_role(function: str) -> Role | None:
    return _ROLES_BY_FUNCTION.get(function) or _ROLES_BY_FUNCTION.get(function.rpartition(".")[2])


def _list_python_arguments(code: str) -> Arguments:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code)
    except SyntaxError, ValueError, MemoryError:
        return []  # Python would not run it either.
    visitor = _PythonVisitor(has_database=bool(_DATABASE_DRIVER.search(code)))
    visitor.visit(tree)
    return visitor.arguments


class _PythonVisitor(ast.NodeVisitor):
    def __init__(self, has_database: bool) -> None:
        self.arguments: Arguments = []
        self._has_database = has_database
        self._values: dict[str, str | None] = {}  # Of the variables that hold a literal.

    def visit_Assign(self, node: ast.Assign) -> None:
        self.generic_visit(node)
        value = self._evaluate_text(node.value)
        for target in node.targets:
            if isinstance(target, ast.Name):
                self._values[target.id] = value

    def visit_Call(self, node: ast.Call) -> None:
        self.generic_visit(node)
        function = _get_function_name(node)
        operands = list(node.args)
        # A method of a path has that path as its first operand.
        if isinstance(node.func, ast.Attribute) and self._evaluate_text(node.func.value):
            operands.insert(0, node.func.value)
        if not operands:
            return
        role = _get_role(function)
        text = self._evaluate_text(operands[0])
        if function.startswith("subprocess."):
            role, text = Role.SCRIPT, text or self._evaluate_argv(operands[0])
        elif function.endswith("execute") and self._has_database:
            role, text = Role.SQL, text and re.sub(r"%(?:\(\w+\))?s", "NULL", text)
        elif function.endswith("open"):
            modes = operands[1:2] + [item.value for item in node.keywords if item.arg == "mode"]
            if any(set(self._evaluate_text(mode) or "") & set("wax+") for mode in modes):
                role = Role.WRITE
        if role and text:
            self.arguments.append((role, text))
        has_destination = function.startswith(("shutil.", "os.re")) and len(operands) == 2
        if role and has_destination and (destination := self._evaluate_text(operands[1])):
            self.arguments.append((Role.WRITE, destination))

    def _evaluate_argv(self, node: ast.expr) -> str | None:
        if not isinstance(node, ast.List | ast.Tuple) or not node.elts:
            return None
        words = [self._evaluate_text(item) or UNKNOWN for item in node.elts]
        return None if words[0] == UNKNOWN else shlex.join(words)

    def _evaluate_text(self, node: ast.expr) -> str | None:
        """Return the string or path that `node` stands for, if it is built from literals."""
        operands = []
        match node:
            case ast.Constant(value=str() as text):
                return text
            case ast.Name():
                return self._values.get(node.id)
            case ast.BinOp(op=ast.Div()):
                operands = [node.left, node.right]
            case ast.Call() if _get_function_name(node) == "Path.home":
                return "~"
            case ast.Call() if _get_function_name(node) == "path.join":
                operands = node.args
            case ast.Call() if _get_function_name(node).endswith(_PATH_FUNCTIONS):
                is_method = isinstance(node.func, ast.Attribute) and not node.args
                operands = [node.func.value] if is_method else node.args  # type: ignore[attr-defined]
        parts = [self._evaluate_text(operand) or "" for operand in operands]
        path = "/".join(parts)
        return path if all(parts) and 0 < len(path) <= limits.MAX_PATH_CHARS else None


def _get_function_name(call: ast.Call) -> str:
    """Return the last two names of the function's expression, such as `shutil.rmtree`."""
    match call.func:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=owner) | ast.Attribute(attr=owner), attr=name):
            return f"{owner}.{name}"
        case ast.Attribute(attr=name):
            return name
    return ""
