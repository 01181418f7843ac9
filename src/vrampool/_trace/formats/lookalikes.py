"""Files that people take for traces, and what to bring instead."""

import re

_SNAPSHOT = "for PyTorch, bring the file that torch.cuda.memory._dump_snapshot() writes"
_LOOKALIKES = {
    # Newer versions leave the banner out, so the shape of a line counts too.
    r"----- RMM LOG|(?m:^\[ *\d+\]\[\d\d:\d\d:\d\d:\d+\]\[\w+ *\])": (
        "is RMM's debug log, which does not list every block; bring the CSV that "
        'rmm.reinitialize(logging=True, log_file_name="rmm.csv") writes'
    ),
    r": vrampool report</title>": "is a report; open it in a browser, or bring its trace",
    r"PyTorch CUDA memory summary": f"is PyTorch's memory summary, which has only totals; {_SNAPSHOT}",
    r'"(?:traceEvents|deviceProperties)"\s*:': f"is a profiler's timeline, not a list of blocks; {_SNAPSHOT}",
    r"(?i)\A\s*<(?:!doctype html|html)": f"is a web page, not a trace; {_SNAPSHOT}",
    r'"(?:segments|device_traces)"\s*:': "has other text before a snapshot's JSON; remove that",
    r'\A\s*(?:\[\s*)?\{\s*"': f"is JSON, but not a memory snapshot; {_SNAPSHOT}",
}


def name_lookalike(start: str) -> str | None:
    """Only for a file that has no trace's header, since a title above one may say anything."""
    return next((cause for pattern, cause in _LOOKALIKES.items() if re.search(pattern, start)), None)
