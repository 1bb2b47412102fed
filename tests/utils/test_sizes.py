import pytest
from hypothesis import given, strategies

from kvfold import InputError
from kvfold.utils.sizes import format_size, parse_count, parse_size, size_above


@pytest.mark.parametrize(
    ("size", "count"),
    [
        (123, 123),
        (1e6, 10**6),
        ("123", 123),
        ("64MiB", 64 << 20),
        (" 1.5 gb ", 15 * 10**8),
        ("8g", 8 << 30),
        ("2 B", 2),
    ],
)
def test_sizes(size, count):
    assert parse_size(size, "size") == count


@pytest.mark.parametrize("size", [0, -1, True, float("inf"), "", "MiB", "1,5GB", "-2MB", "3 parsecs", "9" * 5000, [1]])
def test_bad_sizes_name_the_setting(size):
    with pytest.raises(InputError, match="max_bytes must be a positive size"):
        parse_size(size, "max_bytes")


def test_formatting():
    assert [format_size(count) for count in (12, 1536, 5 << 30)] == ["12 B", "1.5 KiB", "5.0 GiB"]


@pytest.mark.parametrize(
    ("text", "count"), [("32k", 32768), (" 1.5 K", 1536), ("32,768", 32768), ("1m", 1 << 20), (7, 7)]
)
def test_counts(text, count):
    assert parse_count(text, "context") == count


@pytest.mark.parametrize("text", ["", "0", "-1", "1.5", "3,2", "32kb", "1e3", "1024m", True, 2.0, None])
def test_what_is_no_count(text):
    with pytest.raises(InputError, match="context must be"):
        parse_count(text, "context")


@given(strategies.integers(1, 1 << 50))
def test_a_size_above_is_never_less(count):
    assert count <= parse_size(size_above(count), "size") <= 1.01 * count + 103
