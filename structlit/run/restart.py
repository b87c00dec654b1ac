"""Where a call goes on from when its workers have been restarted."""

from dataclasses import replace
from typing import TYPE_CHECKING

from structlit.run import resume
from structlit.run.folder import Survey
from structlit.storage import Location

if TYPE_CHECKING:
    from structlit.run.run import Run

_KEY = "newest checkpoint at the start"


def find_candidates(
    run: "Run", ckpt_path: resume.CkptPath, location: Location | None, survey: Survey | None
) -> resume.Candidates:
    """What `ckpt_path` names, unless an earlier attempt of this call has written a checkpoint. Runs on rank 0."""
    notes = run.world.notes
    if notes is None or survey is None or run.stage != "fit":
        return resume.find_candidates(run, ckpt_path, location, survey)
    committed = survey.checkpoints.committed
    if not notes.check([_KEY]):
        found = resume.find_candidates(run, ckpt_path, location, survey)
        # Only now, so that a restart cannot adopt a folder that the call would have been refused.
        notes.set(_KEY, str(max((manifest.sequence for _, manifest in committed), default=0)))
        return found
    before = int(notes.get(_KEY))
    if any(manifest.sequence > before and not manifest.weights_only for _, manifest in committed):
        return resume.find_candidates(run, "auto", location, survey)
    listing = replace(survey.checkpoints, committed=[entry for entry in committed if entry[1].sequence <= before])
    return resume.find_candidates(run, ckpt_path, location, replace(survey, checkpoints=listing, has_metrics=False))
