"""One node's life: it starts each attempt, supervises it, and stops it."""
