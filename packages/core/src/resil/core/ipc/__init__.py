"""How the processes of one node talk to each other: messages, and counters in shared memory."""
