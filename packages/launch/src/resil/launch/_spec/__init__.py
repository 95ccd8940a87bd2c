"""Plain descriptions of a job: its options, pods, containers and their statuses."""
