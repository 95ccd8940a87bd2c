"""A loader's place in its data. See docs/design/data.md."""
