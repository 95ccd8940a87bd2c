"""What the command line may use of this package."""

from resil.report import _page as pages
from resil.report import _words as words
from resil.report._run import ReportedRun, load_run, runs_among

__all__ = ["ReportedRun", "load_run", "pages", "runs_among", "words"]
