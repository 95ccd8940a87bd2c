"""The one policy that protects a run, whichever loop trains it. See docs/design/session.md."""
