"""What to start on each node: the Controller classes and the run modes."""
