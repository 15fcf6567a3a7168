"""Pictures of the results, for --plots. Nothing else here needs matplotlib."""

import matplotlib.pyplot as plt
import numpy as np
import tables
from stagewire._commands._words import size_text

STYLES = {
    "stagewire": {"color": "#0072b2", "linewidth": 2.5, "marker": "o", "zorder": 3},
    "openmpi": {"color": "#e69f00", "marker": "s"},
    "ucx": {"color": "#009e73", "marker": "^"},
    "gloo": {"color": "#d55e00", "marker": "s"},
    "nccl": {"color": "#009e73", "marker": "^"},
    "null": {"color": "gray", "linestyle": ":"},
    "copy": {"color": "gray", "linestyle": "--"},
}
TITLES = {"c": "C ABI", "torch": "dist.send and dist.recv", "gpu": "Two ranks on one GPU"}
LOOK = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
    "savefig.dpi": 120,
}


def curves(axes, rows, convert):
    """A line through each contender's medians, in a band from its slowest to its fastest turn."""
    for name, style in STYLES.items():
        sizes = np.array([size for size, backends in rows.items() if name in backends])
        if not len(sizes):
            continue
        median, *band = (
            convert(sizes, np.array([rows[size][name][key] for size in sizes]))
            for key in ("latency_us", "fastest_us", "slowest_us")
        )
        axes.plot(sizes, median, label=tables.NAMES[name], **style)
        axes.fill_between(sizes, *band, color=style["color"], alpha=0.12, linewidth=0)
    axes.set(xscale="log", yscale="log")
    axes.set_xticks(list(rows), map(size_text, rows))
    axes.yaxis.set_major_locator(plt.LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.minorticks_off()
    if rows:
        axes.legend()


def transfers(title, echoes):
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8))
    curves(left, tables.by_size(echoes, most=64 << 10, without={"copy"}), lambda _, us: us)
    left.set(title=f"{title}: latency", ylabel="µs one way (lower is better)")
    large = tables.by_size(echoes, least=64 << 10, without={"null"})
    curves(right, large, lambda size, us: size / us / 1e3)
    right.set(title=f"{title}: bandwidth", ylabel="GB/s (higher is better)")
    return figure


def jobs(results):
    figure, axes = plt.subplots(figsize=(10, 3.2))
    bars = axes.barh(
        [f"{job['job']}, {job['ranks']} ranks" for job in results],
        [tables.speed_up(job["backends"]) for job in results],
        color=STYLES["stagewire"]["color"],
        height=0.6,
    )
    axes.bar_label(bars, fmt="%.2fx", padding=4)
    axes.axvline(1, color=STYLES["gloo"]["color"])
    axes.grid(False, axis="y")
    axes.invert_yaxis()
    axes.set(title="Whole jobs", xlabel="Stagewire's speed, where Gloo's is 1")
    return figure


def draw(results, directory):
    directory.mkdir(parents=True, exist_ok=True)
    with plt.rc_context(LOOK):
        for suite, title in TITLES.items():
            if suite in results:
                transfers(title, results[suite]["echoes"]).savefig(directory / f"bench-{suite}.png")
        if "jobs" in results:
            jobs(results["jobs"]["jobs"]).savefig(directory / "bench-jobs.png")
