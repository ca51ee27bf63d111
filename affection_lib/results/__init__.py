"""The run folder: its stages, what each was made from, and papermill."""

from affection_lib.results.run import Run, SavedRun
from affection_lib.results.stage_run import StageRun

__all__ = ["Run", "SavedRun", "StageRun"]
