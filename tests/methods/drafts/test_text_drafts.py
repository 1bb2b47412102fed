import random

import pytest

from kvfold.drafts import DraftRequest, Text
from kvfold.methods.drafts import suffix_index
from kvfold.methods.drafts.suffix_index import SuffixIndex


def longest_match(texts, suffix):
    for length in range(len(suffix), 1, -1):
        followers = [
            text[end]
            for text in texts
            for end in range(length, len(text))
            if text[end - length : end] == suffix[-length:]
        ]
        if followers:
            return length, followers[::-1]
    return 0, []


@pytest.mark.parametrize("seed", range(8))
def test_the_index_finds_what_a_scan_does(seed, monkeypatch):
    monkeypatch.setattr(suffix_index, "_MOST_UNSORTED", 20)
    choose, index, texts = random.Random(seed), SuffixIndex(), [[]]
    alphabet = [0, 1, 70_000, 2**31 - 1][: 2 + seed % 3]
    for _ in range(120):
        if choose.random() < 0.1:
            index.end_text()
            texts.append([])
        index.extend(added := choose.choices(alphabet, k=choose.randrange(9)))
        texts[-1] += added
        suffix = choose.choices(alphabet, k=choose.randrange(12))
        assert index.longest_match(suffix) == longest_match(texts, suffix)


def test_the_oldest_tokens_go_first():
    (index := SuffixIndex()).extend(range(100))
    index.keep_last(10)
    assert (len(index), index.longest_match([89, 90]), index.longest_match([89, 90, 91])) == (10, (0, []), (2, [92]))


def test_a_longer_match_wins_and_is_surer():
    def guess(ending):
        ids = [1, 2, 3, 4, 5, 9, 3, 4, 6, 8, 3, 4, 6, *ending]
        return Text().guess(DraftRequest(ids, len(ids), "", {}), ())

    (common, weak), (quoted, strong) = guess([7, 3, 4]), guess([1, 2, 3, 4])
    assert (common, quoted, guess([4, 3])) == (6, 5, None)
    assert 0 < weak < strong < 1


def test_replies_are_kept_apart_by_salt_and_bounded():
    drafter, shared = Text(history=100), {}

    def guess(salt, ids):
        return drafter.guess(DraftRequest(ids, len(ids), salt, shared), ())

    drafter.finish(DraftRequest([1, 2, 3, 7, 8, 9], 3, "a", shared))
    assert guess("a", [7, 8])[0] == 9
    assert guess("b", [7, 8]) is guess("", [7, 8]) is guess("a", [1, 2]) is guess("a", [8, 9]) is None
    for number in range(50):
        drafter.finish(DraftRequest(list(range(5 * number)), 0, str(number % 7), shared))
        assert sum(map(len, shared["replies"].values())) <= 100
