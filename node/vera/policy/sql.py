"""Classifies the statements of an SQL text with sqlglot."""

import logging
import re
from enum import StrEnum
from functools import lru_cache

lazy import sqlglot
lazy from sqlglot import exp
lazy from sqlglot.errors import SqlglotError

from vera import limits
from vera.policy.operation import Query
from vera.policy.unknown import SOME_NAME, UNKNOWN


class SqlKind(StrEnum):
    READ = "read"
    INSERT = "insert"
    UPDATE = "update"
    DELETE = "delete"  # DELETE and TRUNCATE.
    DROP = "drop"
    SCHEMA = "schema"  # CREATE, ALTER, GRANT and REVOKE.
    UNKNOWN = "unknown"  # It can be any of the others.


_KINDS_BY_NODE = {
    "insert": SqlKind.INSERT,
    "update": SqlKind.UPDATE,
    "merge": SqlKind.UPDATE,
    "delete": SqlKind.DELETE,
    "truncatetable": SqlKind.DELETE,
    "drop": SqlKind.DROP,
    "droppartition": SqlKind.DROP,
    **dict.fromkeys(("create", "alter", "grant", "revoke", "into", "comment"), SqlKind.SCHEMA),
    "command": SqlKind.UNKNOWN,
}
_READ_ROOTS = frozenset(
    (
        *("select", "union", "intersect", "except", "subquery", "values", "describe", "show"),
        *("use", "transaction", "commit", "rollback", "analyze", "summarize", "semicolon"),
    )
)
# sqlglot models the standard functions. Any other function can write, unless it is one of these.
_READ_FUNCTION = re.compile(
    r"pg_(?:\w*size\w*|get_\w+|is_in_recovery|last_\w+|current_\w+|blocking_pids|backend_pid|sleep"
    r"|wal_lsn_diff|postmaster_start_time|typeof|stat_get_\w+)|jsonb?_\w+|(?:regexp|st|ts|quote)_\w+"
    r"|to_(?:char|jsonb?|regclass|tsvector|tsquery)|(?:array|row|string|plainto|websearch)_to_\w+"
    r"|plainto_tsquery|read_(?:csv|json|parquet)(?:_auto)?|current_(?:setting|schema|database)|now|age"
    r"|has_\w+_privilege|version|database|user|date|datetime|time|strftime|julianday|unix_timestamp"
    r"|format_type|formatreadable\w+|uniq\w*|sqlite_version|pragma_table_\w+|typeof|cardinality"
    r"|obj_description|clock_timestamp|getdate|found_rows|todate|tostartof\w+|today|array_\w+"
)
# Commands of psql, sqlite3 and duckdb that only display something.
_DISPLAY_COMMAND = re.compile(
    r"\\(?:d\w*|l|list|x|c|connect|conninfo|timing|pset|set|echo|q|z|s[fv]|[at])\+?(?:\s[^\\`]*)?"
    r"|\.(?:tables?|schema|fullschema|headers?|mode|dump|index(?:es)?|indices|databases|dbinfo|backup"
    r"|width|timer|quit|exit)(?:\s.*)?"
)
_SESSION_STATEMENT = re.compile(
    r"set\s+(?:local\s+|session\s+)?(?:search_path|\w+_timeout|time\s?zone|names|work_mem|enable_\w+"
    r"|nocount|transaction\s+read\s+only)\b[^;(]*|(?:show|describe|desc)\s(?!.*analy)[^;]*|begin\s+read\s+only|pragma\s+\w+"
    r"|pragma\s+\w+_x?(?:info|list|check)\s*\([\w'\"]*\)|pragma\s+foreign_keys\s*=\s*\w+",
    re.IGNORECASE,
)
_EXPLAIN_PREFIX = re.compile(
    r"\s*explain\s+(?:\([\w\s,]*\)\s*|(?:analyze|verbose|query plan|format\s*=\s*\w+)\s+)*",
    re.IGNORECASE,
)
# Quotes and comments differ between these, so text without a dialect is read as each of them.
_DEFAULT_DIALECTS = ("postgres", "mysql")

# sqlglot backtracks, which takes exponential time on some input unless its nodes are limited.
_NODES_PER_CHAR = 2

# sqlglot logs the text of each statement that it does not model.
logging.getLogger("sqlglot").setLevel(logging.CRITICAL)


def classify_query(query: Query) -> frozenset[SqlKind]:
    """Return the kinds of all the statements in `query`, including nested ones."""
    # MySQL executes the content of a comment that starts with `/*!`.
    if len(query.text) > limits.MAX_SQL_CHARS or re.search(r"/\*M?!", query.text):
        return frozenset([SqlKind.UNKNOWN])
    return _classify_text(query.text, query.dialect)


@lru_cache(maxsize=16)  # Several rules ask about the same text.
def _classify_text(text: str, dialect: str | None) -> frozenset[SqlKind]:
    text = text.replace(UNKNOWN, "unknown_value").replace(SOME_NAME, "unknown_value")
    if dialect:
        return frozenset(_parse_kinds(_remove_client_syntax(text), dialect) or [SqlKind.UNKNOWN])
    results = [_parse_kinds(text, name) for name in _DEFAULT_DIALECTS]
    kinds = {kind for result in results for kind in result}
    has_several_statements = ";" in text.rstrip("; \t\r\n")
    if not kinds or (has_several_statements and not all(results)):
        kinds.add(SqlKind.UNKNOWN)
    return frozenset(kinds)


def _remove_client_syntax(text: str) -> str:
    lines = []
    for line in text.splitlines():
        is_display_command = _DISPLAY_COMMAND.fullmatch(line.strip()) and "'" not in line
        lines.append("" if is_display_command else line.removesuffix("\\G").removesuffix("\\gx"))
    # psql's `\copy` takes the arguments of COPY, and writes its file on the client.
    text = re.sub(r"(?im)^([ \t]*\\copy\s.*\sto\s+)'[^'\n]*'", r"\1STDOUT", "\n".join(lines))
    return re.sub(r"(?im)^[ \t]*\\(copy\s.*)", r"\1;", text)


def _parse_kinds(text: str, dialect: str) -> set[SqlKind]:
    """Return the kinds in `text`, or an empty set if it is not valid in `dialect`."""
    try:
        kinds = {SqlKind.READ} if not text.strip() else set()
        for statement in _split_statements(text, dialect):
            kinds |= _classify_statement(statement, dialect)
    except SqlglotError, RecursionError:
        return set()
    return kinds


def _split_statements(text: str, dialect: str) -> list[str]:
    statements = []
    start = 0
    for token in sqlglot.tokenize(text, read=dialect):
        if token.token_type is sqlglot.TokenType.SEMICOLON:
            statements.append(text[start : token.start].strip())
            start = token.end + 1
    statements.append(text[start:].strip())
    return list(filter(None, statements))


def _classify_statement(text: str, dialect: str) -> set[SqlKind]:
    if _SESSION_STATEMENT.fullmatch(text):
        return {SqlKind.READ}
    if explain := _EXPLAIN_PREFIX.match(text):
        # Only EXPLAIN ANALYZE runs its statement.
        if "analy" not in text.lower():
            return {SqlKind.READ}
        text = text[explain.end() :]
    root = sqlglot.parse(text, read=dialect, max_nodes=_NODES_PER_CHAR * len(text) + 100)[0]
    if root is None:
        return {SqlKind.READ}
    kinds = {kind for node in root.walk() if (kind := _classify_node(node))}
    if kinds:
        return kinds
    destinations = [file.sql().lower() for file in root.args.get("files") or ()]
    # DuckDB has no server, so its files are the caller's own.
    is_export = isinstance(root, exp.Copy) and (destinations == ["stdout"] or dialect == "duckdb")
    return {SqlKind.READ if root.key in _READ_ROOTS or is_export else SqlKind.UNKNOWN}


def _classify_node(node: exp.Expr) -> SqlKind | None:
    if isinstance(node, exp.Anonymous):
        return None if _READ_FUNCTION.fullmatch(node.name.lower()) else SqlKind.UNKNOWN
    if isinstance(node, exp.Insert) and (
        node.args.get("overwrite") or node.args.get("alternative")
    ):
        return SqlKind.UPDATE
    if isinstance(node, exp.OnConflict) and node.expressions:
        return SqlKind.UPDATE
    if isinstance(node, exp.Copy) and node.args.get("kind"):
        return SqlKind.UNKNOWN if "program" in node.sql().lower() else SqlKind.INSERT
    return _KINDS_BY_NODE.get(node.key)
