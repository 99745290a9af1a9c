"""Predicts what a command prints, because that can become another command's argument or input."""

import posixpath
import re

from vera import limits
from vera.policy.model import CallContext
from vera.policy.paths import is_within
from vera.policy.shell.arguments import Invocation
from vera.policy.shell.programs import Output, Role
from vera.policy.unknown import DOWNLOADED, SOME_NAME, UNKNOWN, is_known

_SELECTING_OPTIONS = ("-o", "--others", "-m", "--modified", "--deleted")
_FORMAT_DIRECTIVE = re.compile(r"%[-0-9.]*[a-z]")


def predict_output(invocation: Invocation, input_text: str, cwd: str, context: CallContext) -> str:
    """`input_text` is the content of the files that the command reads, or else its input."""
    operands = invocation.operands
    first_operand = (operands[0] or ".") if operands else UNKNOWN
    match invocation.name:
        case "echo":
            words = invocation.command.argv[1:]
            if words and re.fullmatch(r"-[neE]+", words[0]):
                words = words[1:]
            return _expand_escapes(" ".join(words)) + "\n"
        case "printf":
            return _format_text(first_operand, operands[1:])
        case "pwd":
            return cwd
        case "mktemp":
            return _predict_temporary_path(invocation)
        case "dirname" if is_known(first_operand[:1]):
            return posixpath.dirname(first_operand.rstrip("/")) or "."
        case "realpath" | "readlink" if is_known(first_operand[:1]):
            return first_operand if first_operand[0] in "/~" else f"{cwd}/{first_operand}"
        case "which" | "command":
            return f"{UNKNOWN}/{invocation.command.argv[-1]}"
        case "ls" | "git ls-files" if not operands and not invocation.has_option(
            *_SELECTING_OPTIONS
        ):
            return "*\n"
        case "ls":
            return _join_lines([path if "*" in path else SOME_NAME for path in operands])
        case "grep" | "rg" | "git grep" if invocation.has_option(
            "-l", "-L", "--files-with-matches", "--files"
        ):
            roots = [path for role, path in invocation.list_arguments() if role is Role.READ]
            return _join_lines([posixpath.join(root, SOME_NAME) for root in roots or ["."]])
        case "grep" if invocation.has_option("-o"):
            return UNKNOWN
        case "grep" | "head" | "tail":
            # It selects some lines, so a pattern for all of a directory no longer stands for all.
            return re.sub(r"(?m)(?<![^/\n])\*$", SOME_NAME, input_text)
        case "git rev-parse" if invocation.has_option("--show-toplevel"):
            return (
                context.workspace if is_within(posixpath.normpath(cwd), context.workspace) else cwd
            )
        case "git rev-parse" | "git branch" if _prints_current_branch(invocation):
            return context.file_system.get_git_branch(cwd) or SOME_NAME
        case "git diff" if invocation.has_option("--name-only"):
            return SOME_NAME
    match invocation.program.output:
        case Output.INPUT:
            return input_text
        case Output.NAME:
            return SOME_NAME
        case Output.DOWNLOAD:
            return DOWNLOADED
    return DOWNLOADED if DOWNLOADED in input_text else UNKNOWN


def _join_lines(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _prints_current_branch(invocation: Invocation) -> bool:
    if invocation.has_option("--abbrev-ref"):
        return invocation.operands == ["HEAD"]
    return invocation.has_option("--show-current")


def _expand_escapes(text: str) -> str:
    text = text.replace("\\n", "\n").replace("\\t", "\t")
    return UNKNOWN if re.search(r"\\[x0-7u]", text) else text


def _format_text(template: str, values: list[str]) -> str:
    directive_count = len(_FORMAT_DIRECTIVE.findall(template))
    if directive_count == 0:
        return _expand_escapes(template)
    remaining = iter(values)
    # printf repeats its format until every value is used.
    repetition_count = max(1, -(-len(values) // directive_count))
    if len(template) * repetition_count > limits.MAX_SHELL_CHARS:
        return UNKNOWN
    text = _FORMAT_DIRECTIVE.sub(lambda _: next(remaining, ""), template * repetition_count)
    return _expand_escapes(text)


def _predict_temporary_path(invocation: Invocation) -> str:
    if directories := invocation.list_option_values("-p"):
        return posixpath.join(directories[-1], SOME_NAME)
    if invocation.operands and not invocation.has_option("-t", "--tmpdir"):
        return posixpath.join(posixpath.dirname(invocation.operands[0]), SOME_NAME)
    return f"/tmp/{SOME_NAME}"
