"""Tell people and other programs what happens. None of it may hold up the job."""
