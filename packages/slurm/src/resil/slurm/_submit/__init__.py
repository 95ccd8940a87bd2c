"""The submitter's side: from commands and their options to queued jobs."""
