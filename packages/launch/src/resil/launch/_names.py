def name_list(names: list[str]) -> str:
    """Containers as a message names them: ["rank-0", "rank-2"] reads "ranks 0, 2"."""
    if not all(name.startswith("rank-") for name in names):
        return ", ".join(names)
    numbers = ", ".join(name.removeprefix("rank-") for name in names)
    return f"rank {numbers}" if len(names) == 1 else f"ranks {numbers}"
