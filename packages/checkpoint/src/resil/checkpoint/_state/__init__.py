"""Turn the user's objects into trees of tensors and plain values, and back again."""
