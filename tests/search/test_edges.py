"""The wider range that is proposed when the best trials lie at an end."""

from hypothesis import given
from hypothesis import strategies as st
from specs import spec

from rungway.search.importance.edges import edges_of
from rungway.spec.experiment import amend

_RANGES = [
    *({"type": "float", "low": 0, "high": high} for high in (0.5, 0.99, 1, 7)),
    *({"type": "float", "low": low, "high": -0.5} for low in (-1, -9)),
    *({"type": "float", "low": 1e-5, "high": high, "log": True} for high in (1e-2, 1, 100)),
    *({"type": "int", "low": low, "high": 512, "step": 32} for low in (32, 256)),
    *(
        {"type": "int", "low": low, "high": 8, "log": log}
        for low in (1, 4)
        for log in (False, True)
    ),
    {"type": "float", "low": 0.1, "high": 0.9, "step": 0.2},
]


def edge_at(entry, side):
    space = spec(space={"x": entry}).configurations
    (edge,) = edges_of(space, [{"x": entry[side]}] * 5, ["x"])
    return edge


@given(st.sampled_from(_RANGES), st.sampled_from(["low", "high"]))
def test_a_wider_range_is_valid_holds_the_old_one_and_passes_neither_0_nor_1(entry, side):
    edge = edge_at(entry, side)
    assert (edge["side"], edge["bound"]) == (side, entry[side])
    if (wider := edge["wider"]) is not None:
        amend(spec(space={"x": entry}), {"ranges": {"x": {side: wider}}})
        assert wider < entry["low"] if side == "low" else wider > entry["high"]
        assert (wider > 0) == (entry[side] > 0) and wider != 0
        assert side == "low" or (wider < 1) == (entry["high"] < 1)


def test_a_dropout_of_0_has_no_room_and_a_learning_rate_has():
    assert edge_at(_RANGES[0], "low")["wider"] is None
    assert edge_at(_RANGES[6], "high")["wider"] == 0.316
