"""Write the complete tables of results into docs/speed.md, with their charts."""

import re
from pathlib import Path

from benchmarks.chart import Bar, chart
from benchmarks.contenders import OURS, OURS_IN_GENAI, OWN, PEERS, PLAIN, PLAIN_IN_LOADER, Contender
from benchmarks.listing import accuracy_of, figures_of, markdown_table, speed_of
from benchmarks.results import key_of
from benchmarks.table import CALLS, CPU, JOB_MODELS, MODELS, OPTIMIZERS, ROUNDS, Row, rows_for

DOCS = Path(__file__).parents[1] / "docs"


def publish(results: dict, docs: Path = DOCS) -> None:
    """The page has the CPU's figures, and only whole tables of them."""
    sections = {}
    for suite in ROUNDS:
        rows = {row: results["rows"].get(key_of(row)) for row in rows_shown(suite)}
        if None in rows.values():
            continue
        lines = [_line(row, found) for row, found in rows.items()]
        others = "The fastest peer" if suite == OPTIMIZERS else "Others"
        table = markdown_table(["Workload", "Plain, ms", OURS.name, others], lines)
        machines = " ".join(dict.fromkeys(results["machine"][key_of(row)] for row in rows))
        image = f"images/speed-{suite}.svg"
        (docs / image).write_text(chart({row.title: _bars(row, rows[row]) for row in rows}))
        sections[suite] = f"![Speed-ups]({image})\n\n{table}\n\n{machines}"
    if results["size"].keys() == MODELS.keys() and len(results["cost"]) == len(JOB_MODELS):
        sections["cost"] = _cost(results)
    text = (docs / "speed.md").read_text()
    for name, body in sections.items():
        between = rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)"
        text = re.sub(between, lambda _, body=body: body + "\n", text, count=1, flags=re.DOTALL)
    if sections:
        (docs / "speed.md").write_text(text)
        print(f"\nRewrote in docs/speed.md: {', '.join(sections)}.")


def rows_shown(suite: str) -> list[Row]:
    """A workload that two suites time stands on the page once."""
    calls = {row.title for row in rows_for(CPU) if row.suite == CALLS and suite != CALLS}
    return [row for row in rows_for(CPU) if row.suite == suite and row.title not in calls]


def _others(row: Row, found: dict) -> list[Contender]:
    peers = [peer for peer in PEERS if peer.name in found]
    peers.sort(key=lambda peer: -figures_of(found[peer.name]).get("value", 0))
    if row.suite == OPTIMIZERS:
        return peers[:1]
    return [*(each for each in (OURS_IN_GENAI, PLAIN_IN_LOADER) if each.name in found), *peers]


def _line(row: Row, found: dict) -> list[str]:
    def told(each: Contender) -> str:
        cell = found[each.name]
        accuracy = {} if row.new_tokens == 1 else figures_of(cell).get("accuracy", {})
        main = accuracy_of(dict([*accuracy.items()][:1]))
        return ", ".join(filter(None, [speed_of(cell, is_ours=each is OURS), main]))

    others = "<br>".join(f"{each.name} {told(each)}" for each in _others(row, found))
    return [row.title, f"{found[PLAIN.name]:.1f}", told(OURS), others or "not timed"]


def _bars(row: Row, found: dict) -> list[Bar]:
    """Each with its accuracy, as speed alone ranks nobody."""
    return [
        Bar(
            figures["value"],
            ": ".join(filter(None, [each.name, accuracy_of(figures.get("accuracy", {}))])),
            each in OWN,
        )
        for each in (OURS, *_others(row, found))
        if (figures := figures_of(found[each.name]))
    ]


def _cost(results: dict) -> str:
    sizes, costs = results["size"], results["cost"]

    def ratios(figure: str) -> str:
        found = (cost[OURS.name][figure] / cost[PLAIN.name][figure] for cost in costs.values())
        return " and ".join(f"{ratio:.2f}" for ratio in found)

    return (
        f"The fp32 graphs take {min(sizes.values()):.2f} to {max(sizes.values()):.2f} times the "
        f"parameters' bytes. For {' and '.join(costs)}, a job without checks or benchmark takes "
        f"{ratios('seconds')} times as long as Optimum's export, with {ratios('bytes')} times "
        "its peak memory."
    )
