import pytest

from kvfold import InputError
from kvfold.sizes import format_size, parse_size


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
