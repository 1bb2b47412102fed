import codecs
import gzip
import random

import pytest

from kvfold import InputError
from kvfold.utils import text
from kvfold.utils.text import read_text

TEXT = "Café № 5\n\n\tnaïve 日本語 🙂\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (b"", "utf-8-sig"),
        (b"", "utf-16"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
        (b"", "utf-16-le"),
        (b"", "utf-16-be"),
        (b"", "utf-32"),
        (b"", "utf-32-le"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(tmp_path, mark, encoding, line_end):
    (tmp_path / "doc").write_bytes(mark + TEXT.replace("\n", line_end).encode(encoding))
    assert read_text(tmp_path / "doc") == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (random.Random(0).randbytes(4000), "binary file"),
        (bytes(100), "binary file"),
        (b"".join(number.to_bytes(2, "little") for number in range(200)), "binary file"),
        (b"text " * 20_000 + b"\0", "binary file"),
        (b"hello world\nab\0\n", "binary file"),
        (b"%PDF-1.7\n", "is a PDF"),
        (gzip.compress(b"text"), "gzip"),
        ("one\ncafé\n".encode("cp1252"), "line 2 has the byte 0xe9"),
        ("one\ncafés\n".encode("cp1252"), "line 2 has the byte 0xe9"),  # it is valid UTF-16 too
        ("Привет мир\n".encode("utf-16-le"), "without a byte-order mark"),
        ("一二三\n".encode("utf-16-le"), "without a byte-order mark"),  # its first byte is 0, as in big-endian text
        (TEXT.encode("utf-16")[:-1], "not UTF-16 text"),
        (b" \r\n", "no text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused(tmp_path, data, message):
    (tmp_path / "doc").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_text(tmp_path / "doc")


def test_missing_files_folders_and_huge_files(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent: No such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(InputError, match="directory"):
        read_text(tmp_path)
    monkeypatch.setattr(text, "MAX_FILE_BYTES", 1024)
    (tmp_path / "doc").write_text("a" * 1025)
    with pytest.raises(InputError, match=r"limit of 1\.0 KiB"):
        read_text(tmp_path / "doc")
