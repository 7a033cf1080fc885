import pytest

from numapin.kube.parsing import parse


@pytest.mark.parametrize(
    "odd",
    [b'{"f:a":' * 1100 + b"{}" + b"}" * 1100, b"[" * 10_000 + b"]" * 10_000, b"9" * 5000, b'"\xff"'],
    ids=["deep mappings", "deep lists", "long number", "not UTF-8"],
)
def test_an_odd_value_hides_neither_its_object_nor_another(odd):
    first = b'{"managedFields":[{"fieldsV1":%s}],"name":"a\\"{[\\\\"}' % odd
    assert parse(b'{"items":[%s,{"name":"}]","n":7}]}' % first) == {
        "items": [{"name": 'a"{[\\'}, {"name": "}]", "n": 7}]
    }


def test_a_deep_answer_that_is_cut_short_is_no_object():
    with pytest.raises(ValueError, match="Expecting"):
        parse(b'{"a":' * 5000)


def test_unread_keys_are_dropped():
    assert parse(b'{"spec":{"containers":[{"env":[1],"name":"a"}]}}', ["env"]) == {
        "spec": {"containers": [{"name": "a"}]}
    }


def test_a_label_with_the_name_of_an_unread_key_is_kept():
    assert parse(b'{"labels":{"env":"prod"},"env":[1]}', ["env"]) == {"labels": {"env": "prod"}}
