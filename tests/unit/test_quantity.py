import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.errors import InputError
from numapin.quantity import LARGEST, format_bytes, format_millis, parse_bytes, parse_millis, rounded_bytes


@pytest.mark.parametrize("written", [2, 2.0, "2", "2.0", "2.", "+2", "2000m", " 2 ", "2e0", "0.002k", "2000000u"])
def test_two_cpus_however_they_are_written(written):
    assert parse_millis(written) == 2000


@pytest.mark.parametrize(("written", "millis"), [(0.1, 100), (1.001, 1001), (".5", 500), ("1n", 1), (1e-05, 1)])
def test_fractions_are_exact_and_round_up(written, millis):
    assert parse_millis(written) == millis


@pytest.mark.parametrize(
    ("written", "amount"),
    [("1Gi", 2**30), ("1.5Gi", 3 * 2**29), ("1G", 10**9), ("129e6", 129_000_000), ("1E", 10**18), ("1E3", 1000)],
)
def test_byte_units(written, amount):
    assert parse_bytes(written) == amount


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("1GB", "unknown unit"),
        ("1gi", "unknown unit"),
        ("-1", "negative"),
        ("8Ei", "too large"),
        ("1e99", "too large"),
        *((junk, "not a quantity") for junk in ("", "1,5", "1 Gi", "1e999999999", "9" * 10_000, None, True, [1])),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_no_quantity_is_refused(written, cause):
    with pytest.raises(InputError, match=cause):
        parse_bytes(written)


@settings(derandomize=True, max_examples=50)
@given(st.integers(0, 2**20), st.integers(0, 42))
def test_formatting_loses_nothing(number, shift):
    amount = min(number << shift, LARGEST)
    assert parse_bytes(format_bytes(amount)) == amount
    assert parse_millis(format_millis(amount)) == amount


def test_formats():
    assert [format_bytes(amount) for amount in (0, 1000, 2**21, 3 * 2**29)] == ["0", "1000", "2Mi", "1536Mi"]
    assert [rounded_bytes(amount) for amount in (0, 2**30, 3 * 2**29, 10**9)] == ["0", "1Gi", "1.5Gi", "954Mi"]
