"""Counts of what costs time on a real GPU.

`counts` has "upload", "download", "queued upload" (each also with " bytes"), "wait", "launch" (also with the kernel's
name), "torch op", "stream", "capture", "replay" and "replayed op". `sites` counts the first five by (kind, the line of
srdw_fast). An upload is queued if it is from pinned memory and was asked not to block.
"""

import sys
from collections import Counter

from pretend_gpu.state import HOST, state

counts, sites = Counter(), Counter()


def note(kind, size=0):
    """Counts an event. All but launches and queued uploads make the host wait. A capture allows only launches."""
    counts[kind] += 1
    counts[kind + " bytes"] += size
    sites[kind, _site()] += 1
    if kind != "launch" and (state.graph is not None or (state.sync_mode == "error" and kind != "queued upload")):
        raise RuntimeError(f"pretend GPU: {kind} during a capture, or with sync debugging on")


def note_transfer(source, target, size, queued=False):
    if source != target and size and HOST in (source, target):
        note("download" if source != HOST else "queued upload" if queued else "upload", size)


def _site():
    frame = sys._getframe()
    while frame:
        _, inside, file = frame.f_code.co_filename.rpartition("/srdw_fast/")
        if inside and not file.startswith(("ops/", "tests/", ".venv/")):
            return f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"
