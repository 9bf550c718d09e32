"""A gang keeps only the process groups that it needs, and gathers no more than its state."""

import grouping
import pytest
from ranks import TIMEOUT, on_ranks

pytestmark = pytest.mark.slow

DATA, STAGES = {"data": 2}, {"layer": 2, "cuts": [2]}


def test_a_warm_gang_reuses_a_layouts_groups_and_destroys_those_of_others():
    layouts = [DATA, DATA, STAGES, {"tensor": 2}, STAGES, DATA]
    for found in on_ranks(2, grouping.after_each_trial, layouts):
        groups, files = zip(*found, strict=True)
        assert list(map(len, groups)) == [2, 2, 3, 2, 3, 2]
        assert groups[0] == groups[1] != groups[-1]
        assert files[-1] <= files[0]
        assert {timeout for each in groups for timeout in each.values()} == {TIMEOUT}


def test_a_layout_that_is_still_open_keeps_its_groups():
    by_data, by_stages = on_ranks(2, grouping.losses_of_open_trainers, [DATA, STAGES])[0]
    assert by_data == pytest.approx(by_stages)


def test_memory_is_measured_once_the_groups_of_tried_layouts_are_gone():
    for events in on_ranks(2, grouping.groups_while_choosing):
        assert events[:4] == [("memory", 1), ("timed", 2), ("timed", 3), ("timed", 2)]
        assert events[-1] == ("memory", 1)


def test_a_rank_sends_no_more_of_a_checkpoint_than_it_holds():
    for sent, own in on_ranks(3, grouping.bytes_of_a_checkpoint)[1:]:
        assert own < sent < own + 2000
