"""Which of the checks in drop_in.py pass under each peer, and under vrampool with `everything`."""

from argparse import Namespace

from .. import drop_in
from ..report import Report, Table, say, tail
from ..worker import installed_among

DEFAULT_PEERS = ("vrampool", "native")
WITHOUT_TARGET = ("cupy_graph", "send_to_process", "snapshot")


def run(options: Namespace, report: Report) -> None:
    table = Table({"peer": 10, "passes": 8, "target": 38})
    chosen = installed_among(options.peers or DEFAULT_PEERS)
    for peer in chosen + ["everything"] * ("vrampool" in chosen):
        is_ours = peer in ("vrampool", "everything")
        outcomes = drop_in.run_checks(peer, list(drop_in.CHECKS))
        report.record(peer=peer, checks={name: outcome._asdict() for name, outcome in outcomes.items()})
        failed = {name: outcome for name, outcome in outcomes.items() if outcome.result != "ok"}
        missed = failed.keys() - WITHOUT_TARGET if is_ours else set()
        target = f"the {len(outcomes) - len(WITHOUT_TARGET)} checks not marked *"
        table.row(
            peer,
            f"{len(outcomes) - len(failed)} of {len(outcomes)}",
            f"{target} {report.verdict(not missed)}" if is_ours else "",
        )
        for name, outcome in failed.items():
            say(f"  {name + '*' * (name in WITHOUT_TARGET):25}{outcome.result}")
            if name in missed:
                say(tail(outcome.stderr, lines=6))
