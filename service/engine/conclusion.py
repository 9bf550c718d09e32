"""Decides whether a search that is over has finished or failed, and words the reason."""

from typing import Literal, NamedTuple

from rungway.search.search import SearchStatus
from rungway.service.store.rows import ExperimentRow
from rungway.service.store.writer import StoreWriter
from rungway.spec.experiment import Spec


class Conclusion(NamedTuple):
    state: Literal["finished", "failed"]
    reason: str | None


def conclude(
    writer: StoreWriter, row: ExperimentRow, spec: Spec, status: SearchStatus, limit: str | None
) -> Conclusion:
    """Judge a search by its status and its leaderboard. `limit` names what ended it."""
    if status.fault:
        return Conclusion("failed", status.fault)
    failed = writer.last_failed_trial(row.id)
    example = f"; trial {failed.number} {failed.state}: {failed.reason}" if failed else ""
    if status.has_too_many_failures:
        count = status.failures_in_a_row
        return Conclusion("failed", f"{count} trials in a row failed (limits.failures){example}")
    board = writer.leaderboard(row).page(0, 1)
    if not (board["items"] or "note" in board):
        return Conclusion("failed", f"no trial gave a valid result{example or f' within {limit}'}")
    reason = board.get("note")
    furthest = board["items"][0]["step"] if board["items"] else 0
    if furthest and not status.completed:
        reason = (
            f"no trial reached max_steps ({spec.max_steps}) within {limit}: the leader "
            f"is at step {furthest}{example}. Extend the limits to go on"
        )
    elif furthest and spec.constraints and board["items"][0]["state"] != "completed":
        reason = f"no fully trained trial is feasible: the leader is at step {furthest}"
    elif furthest and status.space_is_exhausted:
        reason = "every configuration of the space was tried"
    return Conclusion("finished", reason)
