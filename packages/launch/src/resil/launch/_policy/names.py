import re
from itertools import groupby

_SHORTEST_RANGE = 4


def name_list(names: list[str]) -> str:
    """Name containers for a message, as in "ranks 0, 2, 8-15"."""
    if not all(re.fullmatch(r"rank-\d{1,9}", name) for name in names):
        return ", ".join(names)
    ranks = sorted(int(name.removeprefix("rank-")) for name in names)
    parts = []
    for _, pairs in groupby(enumerate(ranks), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += run if len(run) < _SHORTEST_RANGE else [f"{run[0]}-{run[-1]}"]
    noun = "ranks" if len(ranks) > 1 else "rank"
    return f"{noun} {', '.join(parts)}"
