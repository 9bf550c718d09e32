"""How many ranks the workers of each experiment have, where its spec gives a range."""

from collections.abc import Sequence

from rungway.service.cluster.resources import Size
from rungway.service.cluster.sharing import ResourceRequest, has_room_for
from rungway.service.engine.claims import Claim


class WorldSizes:
    def __init__(self, worthwhile_seconds: float) -> None:
        self._worthwhile_seconds = worthwhile_seconds
        self._chosen: dict[str, int] = {}

    def choose(
        self,
        claims: Sequence[Claim],
        narrowest: list[ResourceRequest],
        sizes: tuple[tuple[str, Size], ...],
    ) -> list[int]:
        """Only what would be idle, with every experiment at its narrowest, goes to wider gangs."""
        needs = list(narrowest)
        for index, claim in enumerate(claims):
            most = self._most(claim)
            for ranks in reversed(claim.spec.resources.widths[1:]):
                if ranks <= most and has_room_for(tuple(needs), sizes, index, ranks):
                    needs[index] = needs[index]._replace(ranks=ranks)
                    break
        self._chosen = {c.experiment: need.ranks for c, need in zip(claims, needs, strict=True)}
        return [need.ranks for need in needs]

    def _most(self, claim: Claim) -> int:
        if claim.longest_job >= self._worthwhile_seconds:
            return claim.widest
        # After a restart, its workers say what it was.
        adopted = max((worker.ranks for worker in claim.workers), default=1)
        return min(self._chosen.get(claim.experiment, adopted), claim.widest)
