"""The benchmark's results as a table and a plot."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]


def _rounded(ms: float) -> str:
    return f"{ms:.3g}" if ms < 100 else f"{ms:.0f}"


def table(rows: list[Row]) -> str:
    lines = [
        "| Workload | Contender | Set-up | ms a step (range) | × native | Firing | First call, s | Peak MB | Step MB |",
        "|---|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        native = next((r for r in rows if (r["workload"], r["name"]) == (row["workload"], "native")), None)
        cells = [
            row["workload"],
            f"{row['name']} {row['version']}" if row["name"] not in ("native", "loop") else f"`{row['name']}`",
            row["setup"],
            "{} ({}-{})".format(*map(_rounded, (row["ms"], min(row["turns"]), max(row["turns"])))),
            f"{row['ms'] / native['ms']:.2f}" if native else "",
            ", ".join(f"{100 * share:.1f}" for share in row["firing"]) + " %",
            f"{row['first_call_s']:.1f}",
            f"{row['peak_mb']:.0f}",
            f"{row['step_mb']:.0f}",
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot(rows: list[Row], path: Path) -> None:
    groups = {
        name: [row for row in rows if row["workload"] == name] for name in dict.fromkeys(r["workload"] for r in rows)
    }
    heights = [len(group) + 0.5 for group in groups.values()]
    figure = Figure(figsize=(7, 0.22 * sum(heights) + 0.6 * len(groups) + 0.4), layout="constrained")
    axes = figure.subplots(len(groups), squeeze=False, height_ratios=heights)[:, 0]
    for ax, (name, group) in zip(axes, groups.items(), strict=True):
        labels = [f"{row['name']}, {row['setup']}" for row in group]
        colours = [{"native": "#0072B2", "loop": "#56B4E9"}.get(row["name"], "#999999") for row in group]
        ax.bar_label(ax.barh(labels, [row["ms"] for row in group], color=colours), fmt=_rounded, padding=3)
        ax.set_title(name, loc="left", fontsize=10)
        ax.invert_yaxis()
        ax.margins(x=0.1)
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("Median time of a training step, or of a simulated second (ms)")
    figure.savefig(path, dpi=120)
