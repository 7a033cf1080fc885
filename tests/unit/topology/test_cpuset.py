import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from numapin.errors import InputError
from numapin.topology.cpuset import (
    HIGHEST_CPU,
    LONGEST_CPULIST,
    format_cpulist,
    lowest,
    mask_of,
    members,
    parse_cpulist,
)

seeded = settings(derandomize=True, deadline=None, database=None)
cpu_numbers = st.sets(st.integers(0, 40) | st.integers(0, HIGHEST_CPU), max_size=40)


@pytest.mark.parametrize(
    ("text", "cpus"),
    [
        ("", []),
        ("\n", []),
        ("0", [0]),
        ("0-3,8", [0, 1, 2, 3, 8]),
        (" 0 - 1 , 8 ,\r\n", [0, 1, 8]),
        ("8,0", [0, 8]),
        ("0-2,1-3", [0, 1, 2, 3]),
        ("5-5", [5]),
        ("010", [10]),
        ("0-1\n\0", [0, 1]),
        ("8191", [8191]),
    ],
)
def test_reads_lists_as_the_kernel_and_people_write_them(text, cpus):
    assert list(members(parse_cpulist(text))) == cpus


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("3-1", "write 1-3"),
        ("8192", "highest number allowed, 8191"),
        ("0-99999999999999999999", "highest number allowed"),
        ("-1", 'cannot read "-1"'),
        ("0,,1", 'cannot read ""'),
        ("0 1", 'cannot read "0 1"'),
        ("1.5", 'cannot read "1.5"'),
        ("\N{ARABIC-INDIC DIGIT ONE}", "is not a list"),
        ("0\x1b[31m", r"0\\x1b"),
        pytest.param("0," * LONGEST_CPULIST, "at most 32768 characters", id="too long"),
    ],
)
def test_refuses_other_text_and_says_why(text, message):
    with pytest.raises(InputError, match=message):
        parse_cpulist(text)


def test_formats_runs_as_ranges():
    assert format_cpulist(mask_of([100, 0, 1, 3, 9, 10, 11])) == "0-1,3,9-11,100"
    assert format_cpulist(0) == ""


def test_the_longest_list_of_the_largest_machine_can_be_read_back():
    two_in_three = mask_of(cpu for cpu in range(HIGHEST_CPU + 1) if cpu % 3)
    assert parse_cpulist(format_cpulist(two_in_three)) == two_in_three


@seeded
@given(cpu_numbers)
def test_a_set_survives_formatting_and_parsing(numbers):
    mask = parse_cpulist(format_cpulist(mask_of(numbers)))
    assert list(members(mask)) == sorted(numbers)
    assert lowest(mask) == min(numbers, default=-1)


@seeded
@given(cpu_numbers)
def test_no_two_ranges_could_be_joined(numbers):
    starts = [number for number in numbers if number - 1 not in numbers]
    assert len(list(filter(None, format_cpulist(mask_of(numbers)).split(",")))) == len(starts)


@seeded
@given(st.text("0123456789,- \nx", max_size=12))
def test_any_text_is_read_or_refused_with_an_input_error(text):
    try:
        mask = parse_cpulist(text)
    except InputError:
        return
    assert mask.bit_length() <= HIGHEST_CPU + 1
