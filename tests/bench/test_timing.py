import pytest

from actop.bench.timing import typical


def test_a_change_of_pace_does_not_distort_a_ratio():
    # The machine halves its speed in the middle round, between the two contenders.
    times = typical({"ours": [1, 1, 1, 2, 2], "theirs": [1.2, 1.2, 2.4, 2.4, 2.4]})
    assert times["theirs"] / times["ours"] == pytest.approx(1.2)
    assert 1 <= times["ours"] <= 2
