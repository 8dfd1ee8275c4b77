"""The plots of the HTML page. They contain only numbers and fixed labels, never text that a user supplied."""

import base64
import io
from collections.abc import Callable
from typing import TypeVar

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, NullFormatter

from genrec_deploy.verify.schema import BundleResult, Gate, LatencyGate, ParityGate

STYLE = {"svg.fonttype": "none", "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
HEIGHT_INCHES = 2.7
WIDE_INCHES = 6.2
NARROW_INCHES = 3.6
COLOR_COUNT = 10  # in matplotlib's default color cycle

GateT = TypeVar("GateT", bound=Gate)


def render_plots(result: BundleResult) -> dict[str, dict[str, str]]:
    """Return the plots for one bundle as base64-encoded SVG, by section name and then by title."""
    plots = {}
    with rc_context(STYLE):  # type: ignore[arg-type]
        if result.latency is not None:
            plots["latency"] = {
                **_render_plot("Latency distributions", _draw_latency_distributions, result.latency, WIDE_INCHES),
                **_render_plot("Speed-up over eager", _draw_speedups, result.latency, NARROW_INCHES),
            }
        plots["parity"] = _render_plot("Score errors against eager fp32", _draw_errors, result.parity, WIDE_INCHES)
    return plots


def _render_plot(title: str, draw: Callable[[Axes, GateT], None], gate: GateT, width_inches: float) -> dict[str, str]:
    """Draw `gate` on a new figure, and return `{title: base64-encoded SVG}`."""
    figure = Figure((width_inches, HEIGHT_INCHES), layout="constrained")
    draw(figure.add_subplot(title=title), gate)
    svg = io.BytesIO()
    figure.savefig(svg, format="svg")
    return {title: base64.b64encode(svg.getvalue()).decode()}


def _draw_latency_distributions(axes: Axes, gate: LatencyGate) -> None:
    """Draw the cumulative distribution of the call times, for each batch size and each model."""
    for index, comparison in enumerate(gate.batches):
        for name, timing, line_style in (("bundle", comparison.bundle, "-"), ("eager", comparison.eager, ":")):
            axes.plot(
                timing.percentiles_ms,
                range(len(timing.percentiles_ms)),
                color=_get_color(index),
                linestyle=line_style,
                label=f"batch {comparison.batch}, {name}",
            )
    axes.set(xscale="log", xlabel="ms, request to response", ylabel="calls within that time, %")
    axes.xaxis.set(major_formatter=FormatStrFormatter("%g"), minor_formatter=NullFormatter())
    _add_legend(axes)


def _draw_speedups(axes: Axes, gate: LatencyGate) -> None:
    """Draw one bar for each batch size."""
    labels = [str(comparison.batch) for comparison in gate.batches]
    speedups = [comparison.speedup for comparison in gate.batches]
    colors = [_get_color(index) for index in range(len(gate.batches))]
    axes.bar_label(axes.bar(labels, speedups, color=colors), fmt="%.2fx")
    axes.axhline(1, color="gray", linestyle=":")
    axes.set(xlabel="batch size", ymargin=0.15)


def _draw_errors(axes: Axes, gate: ParityGate) -> None:
    """Draw the histogram of the score errors, with one bar for each power of ten."""
    counts = list(gate.errors_by_power.values())
    left_edges = [10.0**power for power in gate.errors_by_power]
    # A bar spans its decade. The last bar ends at the worst error, but keeps a minimum width so that it is visible.
    widths = [min(9 * edge, max(gate.worst_error - edge, edge / 5)) for edge in left_edges]
    axes.bar(left_edges, counts, widths, align="edge", edgecolor="white", log=bool(counts))
    axes.axvline(gate.tolerance.worst, color="C3", label=f"limit, {gate.tolerance.worst:.2g}")
    axes.set(xscale="log", xlabel="absolute error; all errors below 1e-8 are in one bar", ylabel="scores")
    _add_legend(axes)


def _get_color(index: int) -> str:
    return f"C{index % COLOR_COUNT}"


def _add_legend(axes: Axes) -> None:
    axes.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))
