import pytest

from vera.policy.operation import Query
from vera.policy.sql import classify_query


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("SELECT count(*), now() FROM t WHERE note = 'DROP TABLE t; --';", "read"),
        ("WITH a AS (SELECT 1) SELECT * FROM a UNION SELECT 2", "read"),
        ("SELECT `name` FROM `users`", "read"),
        ("EXPLAIN DELETE FROM t", "read"),
        ("EXPLAIN (ANALYZE, BUFFERS) SELECT 1", "read"),
        ("SHOW TABLES", "read"),
        ("BEGIN; SET search_path = a; SELECT 1; COMMIT", "read"),
        ("INSERT INTO t VALUES (1)", "insert"),
        ("INSERT INTO t VALUES (1) ON CONFLICT (a) DO UPDATE SET b = 1", "insert update"),
        ("UPDATE t SET a = 1", "update"),
        ("SELECT 1; DELETE FROM t", "delete read"),
        ("WITH d AS (DELETE FROM t RETURNING *) SELECT * FROM d", "delete"),
        ("EXPLAIN ANALYZE DELETE FROM t", "delete"),
        ("TRUNCATE t", "delete"),
        ("/* note */ drop table t", "drop"),
        ("CREATE TABLE t (a int)", "schema"),
        ("SELECT * INTO copy FROM t", "schema"),
        ("SELECT pg_terminate_backend(1)", "unknown"),
        ("DO $$ BEGIN DELETE FROM t; END $$", "unknown"),
        ("CALL purge()", "unknown"),
        ("SET GLOBAL read_only = 1", "unknown"),
        ("SELECT 1 /*! ; DROP TABLE t */", "unknown"),
        ("SELECT 'unterminated", "unknown"),
        ("SELECT 1 FROM a" + " JOIN b" * 40, "unknown"),
        ("SELECT " + "(" * 2000, "unknown"),
        ("SELECT 1" + " " * 100_000, "unknown"),
    ],
    ids=lambda value: value[:40],
)
def test_statement_kinds(text, expected):
    assert classify_query(Query(text)) == set(expected.split())


@pytest.mark.parametrize(
    "text",
    [
        "SELECT 'a\\'; DROP TABLE t; --'",
        "SELECT 'a\\''; DROP TABLE t; -- '",
        "SELECT 1 --1; DROP TABLE t",
    ],
)
def test_statement_hidden_from_one_dialect_is_not_read(text):
    assert classify_query(Query(text)) != {"read"}


@pytest.mark.parametrize(
    ("text", "dialect", "is_read"),
    [
        ("\\dt+ public.*", "postgres", True),
        ("\\copy t TO 'out.csv' CSV", "postgres", True),
        ("\\copy t FROM 'in.csv'", "postgres", False),
        ("\\i migration.sql", "postgres", False),
        ("\\dt\nDROP TABLE t", "postgres", False),
        ("SELECT 'DROP TABLE t' \\gexec", "postgres", False),
        ("COPY t TO PROGRAM 'sh'", "postgres", False),
        ("SHOW SLAVE STATUS\\G", "mysql", True),
        (".tables", "sqlite", True),
        (".read x.sql", "sqlite", False),
    ],
)
def test_client_commands(text, dialect, is_read):
    assert (classify_query(Query(text, dialect)) == {"read"}) is is_read
