"""What the launcher observes of running workers: hangs, stacks, timers and resource use."""
