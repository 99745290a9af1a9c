"""Edits of JSON and TOML settings keep the text around them."""

import json
import tomllib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vera.errors import InputError
from vera_tools.protect.documents import SettingsDocument

JSON_PATH = Path("settings.json")
TOML_PATH = Path("config.toml")
SERVER = {"command": '/a "b"/é', "args": ["mcp"]}


@pytest.mark.parametrize(
    "text",
    [
        '{\n  "a": 1\n}\n',
        '{\n\t"a": 1.50,\n\t"b": "\\u00e9 // text"\n}',
        '\ufeff{\r\n    "a": [1, 2]\r\n}\r\n',
        '// header\n{\n  "a": 1 // beside a\n  /* below a */\n}\n// footer',
        '{\n  "a": 1, // trailing comma\n}\n',
        '{\n  "servers": {\n    "other": {} // kept\n  },\n  "z": null\n}\n',
        '{"servers":{"other":1},"z":2}',
        "{\n  // only a comment\n}\n",
    ],
)
def test_json_edit_is_reversible(text):
    document = SettingsDocument(JSON_PATH, text)
    document.set_value(("servers", "vera"), SERVER)
    assert SettingsDocument(JSON_PATH, document.text).get_value("servers", "vera") == SERVER
    document.delete_value(("servers", "vera"))
    assert document.text == text


def test_json_edit_uses_indentation_and_line_endings_of_file():
    document = SettingsDocument(JSON_PATH, '{\r\n\t"a": 1 // one\r\n}\r\n')
    document.set_value(("b", 0), 2)
    assert document.text == '{\r\n\t"a": 1, // one\r\n\t"b": [\r\n\t\t2\r\n\t]\r\n}\r\n'


def test_json_deletion_keeps_adjacent_comments():
    document = SettingsDocument(JSON_PATH, '{\n  // above\n  "a": 1, // beside\n  "b": 2\n}')
    document.delete_value(("a",))
    assert document.data == {"b": 2}
    assert "// above\n" in document.text
    assert "// beside\n" in document.text


@settings(max_examples=40)
@given(
    data=st.dictionaries(st.text(), st.lists(st.text() | st.integers(), max_size=3), min_size=2),
    indent=st.sampled_from([None, 0, 2, "\t"]),
    index=st.integers(0, 9),
)
def test_json_edits_agree_with_standard_parser(data, indent, index):
    document = SettingsDocument(JSON_PATH, json.dumps(data, indent=indent))
    deleted_key = list(data)[index % len(data)]
    document.delete_value((deleted_key,))
    del data[deleted_key]
    extended_key = next(iter(data))
    document.set_value((extended_key, len(data[extended_key])), SERVER)
    data[extended_key].append(SERVER)
    assert json.loads(document.text) == data


@pytest.mark.parametrize(
    "text",
    [
        'model = "x"  # beside\n\n# above\n[servers.other]\ncommand = "y"\n',
        "[servers.a]\nx = 1\n\n[tui]\ny = 2\n\n# above b\n[servers.b]\nx = 1  # beside\n",
        "[servers.a]\nx = 1\n\n# above tui\n[tui]\ny = 2\n",
        '\ufeff# header\r\nmodel = "x"\r\n',
        "servers = { other = { x = 1 } }\n",
        'servers.other.x = 1\nmodel = "x"\n',
        'model = "no final line feed"',
    ],
)
def test_toml_edit_keeps_values_and_comments(text):
    document = SettingsDocument(TOML_PATH, text)
    original_data = document.data
    document.set_value(("servers", "vera"), SERVER)
    assert tomllib.loads(document.text.removeprefix("\ufeff"))["servers"]["vera"] == SERVER
    document.delete_value(("servers", "vera"))
    assert document.data == original_data
    assert document.text.split() == text.split()


def test_toml_deletion_keeps_comment_of_next_table():
    document = SettingsDocument(TOML_PATH, "[servers.vera]\nx = 1\n\n# above tui\n[tui]\ny = 2\n")
    document.delete_value(("servers", "vera"))
    assert document.text.strip() == "# above tui\n[tui]\ny = 2"


@pytest.mark.parametrize(
    ("path", "text", "expected_message"),
    [
        (JSON_PATH, '{\n"a": 1\n"b": 2}', "line 3 column 1"),
        (JSON_PATH, '{"a": 1, "a": 2}', "Duplicate key"),
        (JSON_PATH, '{"a": 1} /* unterminated', "Extra data"),
        (JSON_PATH, '{"a": [', "Expecting value"),
        (JSON_PATH, "[]", "must contain a JSON object"),
        (JSON_PATH, "[" * 5000, "cannot parse"),
        (TOML_PATH, "a = \n", "line 1"),
    ],
    ids=range(7),
)
def test_invalid_document_is_refused(path, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        SettingsDocument(path, text)


def test_value_of_another_type_is_not_overwritten():
    document = SettingsDocument(JSON_PATH, '{"hooks": []}')
    with pytest.raises(InputError, match=r"`hooks` in settings\.json must be an object"):
        document.set_value(("hooks", "PreToolUse", 0), 1)
