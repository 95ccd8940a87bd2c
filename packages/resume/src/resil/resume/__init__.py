"""Steer `resil launch --auto-resume`. Without it, these calls do nothing.

See docs/guides/auto-resume.md.
"""

from resil.resume._hints import ignore, mark_loop, track

__all__ = ["ignore", "mark_loop", "track"]
