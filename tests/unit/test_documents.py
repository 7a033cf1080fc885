import json
import random
from contextlib import suppress

import pytest

from numapin.documents import DEEPEST_NESTING, LARGEST_FILE, parse_documents, read_documents
from numapin.errors import InputError
from numapin.host.go_yaml import parse_go_yaml

YAML = "# caf\u00e9\nmode: observe\nweights:\n  cpu: 2\n"
JSON = '{\n\t"mode": "observe",\n\t"weights": {"cpu": 2}\n}\n'
MEANT = {"mode": "observe", "weights": {"cpu": 2}}


def parse(text):
    return parse_documents(text.encode(), "f.yaml")


@pytest.mark.parametrize("text", [YAML, JSON], ids=["yaml", "json"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=["lf", "crlf", "cr"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"])
def test_a_file_reads_the_same_however_it_was_saved(text, line_end, encoding):
    assert parse_documents(text.replace("\n", line_end).encode(encoding), "f") == [MEANT]


def test_a_byte_of_another_encoding_is_harmless_in_a_comment_and_shows_in_a_value():
    assert parse_documents("# caf\u00e9\na: caf\u00e9".encode("cp1252"), "f") == [{"a": "caf\ufffd"}]


@pytest.mark.parametrize("form", ['a: "{}"', "a: {}", '{{"a": "{}"}}'])
def test_a_value_keeps_its_characters(form):
    assert parse(form.format("x\xa0\u00e9\U0001f600")) == [{"a": "x\xa0\u00e9\U0001f600"}]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        *((text, text) for text in ("off", "no", "on", "0:1", "0,8", "1_000", "0x3", "2026-01-01", ".inf", "1e999")),
        *((text, text) for text in ("010", "-010", "1.10", "1e3", "True")),
        ("-10", -10),
        ("2.0", 2.0),
        ("<<", "<<"),
        ("=", "="),
        ("", None),
        ('!!int "2"', 2),
        ("!!float 2.5", 2.5),
        ("true", True),
        ("~", None),
        ('"2"', "2"),
        ("!!str 2", "2"),
        ("9" * 50, "9" * 50),
    ],
)
def test_a_scalar_loses_nothing_that_was_typed(written, value):
    [document] = parse(f"key: {written}")
    assert (document["key"], type(document["key"])) == (value, type(value))


def test_keys_are_text():
    assert parse("1: a\ntrue: b\nnull: c") == [{"1": "a", "true": "b", "null": "c"}]


def test_empty_documents_are_left_out():
    assert parse("---\n# Source: chart/empty.yaml\n---\na: 1\n...\n---\n") == [{"a": 1}]
    assert parse("") == []


def test_json_values_in_a_row_and_flow_yaml():
    assert parse('{"a": "\\ud83d\\ude00"}\n{"b": NaN}') == [{"a": "\U0001f600"}, {"b": "NaN"}]
    texts = ["\U0001f600", r"\ud83d\ude00", "\\\U0001f600", "\x7f\x85\u2028\uffff/", "}\n{"]
    for ensure_ascii in (True, False):
        assert parse(json.dumps({"a": texts}, indent=4, ensure_ascii=ensure_ascii)) == [{"a": texts}]
    assert parse("{a: [1, 2]}") == [{"a": [1, 2]}]
    assert parse('{"a": 1}\n---\n{"b": 2} # both are YAML') == [{"a": 1}, {"b": 2}]


def test_an_alias_stands_for_the_latest_anchor_of_its_name():
    assert parse("[&a 1, *a, &a 2, *a, {*a : x}, *a]") == [[1, 1, 2, 2, {"2": "x"}, 2]]


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    [document] = parse("a: &a {x: 1, y: 1}\nb: &b {y: 2, z: 2}\nc: {x: 0, <<: [*a, *b]}")
    assert document["c"] == {"x": 0, "y": 1, "z": 2}


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3", 'f.yaml, line 3: the key "a" is given twice'),
        ('{"a": 1,\n"a": 2}', 'f.yaml, line 2: the key "a" is given twice'),
        ('{"a": 1}\n{"a": 1,\n"a": 2}', 'f.yaml, line 3: the key "a" is given twice'),
        ('{"a": 1}\n{"a": 1\n"b": 2}', "line 3: did not find expected ',' or '}'"),
        ("a: 1\n---\n\ufeffb: 2\nc: 3", "line 4: did not find expected <document start>"),
        ("a: !!bool [x]", "line 1: expected a scalar node"),
        ("a: !!timestamp 2026-99-99", "line 1: could not determine a constructor for the tag"),
        ("!!merge [a]: b", "f.yaml"),
        ("!<%c0%80> a", "f.yaml is not valid YAML"),
        ("a: *b", "line 1: found undefined alias"),
        ("a: &a " + "[" * 60 + "]" * 60 + "\nb: " + "[" * 60 + "*a" + "]" * 60, "line 2: values may be nested at most"),
        (
            "a:\n\tb: 1",
            'line 2: found character that cannot start any token while scanning for the next token, in "\\tb: 1"',
        ),
        ("```yaml\na: 1\n```", "line 1: found character that cannot start any token"),
        ('{\n// why\n"a": 1}', "line 3: did not find expected"),
        ('["\\ud800"]', "line 1: found invalid Unicode character escape"),
        ('// why\n{\n"a": 1}', "line 3: mapping values are not allowed"),
        ("a:\xa01\nb: 2", "line 2: mapping values are not allowed"),
        ("a: 1\n b: 2", "line 2: mapping values are not allowed"),
        ("a: {{ .Values.cpus }}", 'found unhashable key while constructing a mapping, in "a: {{ .Values.cpus }}"'),
        ("a: !!python/object:os.system x", "could not determine a constructor"),
        ("a: &a [*a]", "and not for themselves"),
        ("a: {<<: 1}", "line 1: expected a mapping or list of mappings for merging"),
        ("\u00e9: 1\na: \x01", r'line 2: control characters are not allowed, in "a: \x01"'),
        (LAUGHS, "aliases may stand for at most 100000 values"),
        ("[" * 100_000, "line 1: exceeded maximum nesting depth"),
        ("[" * 101 + "]" * 101, "nested at most 100 deep"),
        ("a: " + "[" * 101 + "]" * 101, "nested at most 100 deep"),
        ("a: " + "[" * 100_000, "line 1: exceeded maximum nesting depth"),
        ("[" + "[]," * 500_000 + "[]]", "too many values: the limit is 1000000"),
        ("-\n" * 1_000_001, "too many values"),
        ("- " * 100_000, "nested at most 100 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_errors_name_the_place_and_the_cause(text, message):
    with pytest.raises(InputError) as refused:
        parse(text)
    assert message in str(refused.value)


@pytest.mark.parametrize("start", ["", "# YAML\n"])
def test_nesting_up_to_the_limit_is_read(start):
    assert len(parse(start + "[" * DEEPEST_NESTING + "]" * DEEPEST_NESTING)) == 1


def test_a_huge_or_missing_file_is_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(100 * LARGEST_FILE)
    with pytest.raises(InputError, match="larger than the limit of 32Mi"):
        read_documents(tmp_path / "huge")
    with pytest.raises(InputError, match=r"cannot read .*absent: No such file"):
        read_documents(tmp_path / "absent")


def test_no_text_raises_another_error():
    pieces = [*"[]{}:,-?|>'\"#%\\\n\r\t \0\x85\ufeff", ": ", "- ", "<<", "<<: ", "a", "1", "&a ", "*a ", "---\n", "\\U"]
    pieces += ["! ", "!<%c0%80> ", "!<plain> ", "%TAG ! %ff\n", "%YAML 9.9\n", "\\ud83d", "\\ude00", '{"', "9" * 29]
    pieces += [f"!!{tag} " for tag in ("merge", "value", "map", "seq", "str", "int", "null", "set", "binary")]
    rng = random.Random(0)
    for _ in range(4000):
        data = "".join(rng.choices(pieces, k=rng.randint(1, 8))).encode()
        with suppress(InputError):
            assert isinstance(parse_documents(data, "f"), list)
        with suppress(InputError):
            assert isinstance(parse_go_yaml(data, "f", "kubectl", lambda _warning: None), list)
