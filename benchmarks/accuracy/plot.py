"""The README's plot of predicted against measured memory."""

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks.accuracy.suite import errors_of

MiB = 1 << 20
_MARKERS = "*osD^vPX"
_TICKS = {1: "1 MiB", 10: "10 MiB", 100: "100 MiB", 1024: "1 GiB", 10240: "10 GiB", 81920: "80 GiB"}


def draw(predictions, path):
    errors = errors_of(predictions)
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    amounts, shares = figure.subplots(1, 2)
    for marker, kind in zip(_MARKERS, dict.fromkeys(row.kind for row in errors), strict=True):
        rows = [row for row in errors if row.kind == kind]
        measured = [row.measured / MiB for row in rows]
        style = {"marker": marker, "s": 22, "alpha": 0.6, "linewidths": 0}
        if rows[0].source.startswith("own"):
            style |= {"s": 45, "alpha": 0.9, "color": "black", "zorder": 3}
        amounts.scatter(measured, [predictions[row] / MiB for row in rows], label=kind, **style)
        shares.scatter(measured, [errors[row] for row in rows], **style)

    amounts.axline((1, 1), (2, 2), color="grey", linewidth=0.8, zorder=0)
    amounts.set(xscale="log", yscale="log", ylabel="Predicted with no GPU")
    amounts.legend(frameon=False)
    shares.axhline(0, color="grey", linewidth=0.8, zorder=0)
    shares.set(xscale="log", ylabel="Error (linear within 1%)", ylim=(-200, 200))
    shares.set_yscale("symlog", linthresh=1)
    shares.set_yticks([-100, -10, -1, 0, 1, 10, 100])
    shares.yaxis.set_major_formatter(ticker.PercentFormatter(decimals=0))
    for axis in (amounts.xaxis, amounts.yaxis, shares.xaxis):
        axis.set_ticks(list(_TICKS), _TICKS.values())
        axis.set_minor_locator(ticker.NullLocator())
    for axes in (amounts, shares):
        axes.set_xlabel("Measured on a real GPU")
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=130, metadata={"Software": None})
