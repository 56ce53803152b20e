"""
Charts as SVG data URIs.

The page adds titles and legends, so that no name passes through Matplotlib, which would parse `$` as mathematics and
lacks the glyphs of most scripts.
"""

import io
from collections.abc import Iterable, Mapping

import numpy as np
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dgod_d2.report.images import encode_data_uri

_MAX_POINT_COUNT = 400
_GRAY = "#5d6675"
_STYLE = {
    "figure.figsize": (3.8, 2.7),
    "font.size": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.edgecolor": "#c3c9d2",
    "axes.labelcolor": _GRAY,
    "grid.color": "#eceff3",
    "xtick.color": _GRAY,
    "ytick.color": _GRAY,
    "lines.linewidth": 1.4,
    "svg.hashsalt": "dgod",  # the same runs give the same file
}
_use_style = style.context(["default", _STYLE])

Series = Iterable[tuple[str, np.ndarray]]
"""Pairs of a color and points [2, n]."""


@_use_style
def draw_training_chart(series: Series) -> str:
    """Plot each series of (iterations, values) as a curve."""
    axes = _create_axes(xlabel="iteration")
    for color, points in series:
        # Long runs are averaged in bins, which also smooths the curve.
        bins = np.array_split(points, min(points.shape[1], _MAX_POINT_COUNT), axis=1)
        iterations, values = np.transpose([chunk.mean(1) for chunk in bins])
        axes.plot(iterations, values, color=color, marker="o" if len(bins) < 10 else "", markersize=3)
    return _encode_chart(axes)


@_use_style
def draw_precision_recall_chart(series: Series) -> str:
    """Plot the interpolated curve of each series of (recall, precision), in percent."""
    axes = _create_axes(xlabel="recall, %", ylabel="precision, %", xlim=(0, 101), ylim=(0, 102))
    for color, (recall, precision) in series:
        # The highest precision at this recall or above, which is what AP averages.
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        axes.step([0, *recall, recall.max(initial=0)], [envelope.max(initial=0), *envelope, 0], color=color)
    return _encode_chart(axes)


@_use_style
def draw_embedding_chart(domains: Mapping[str, np.ndarray], colors: Mapping[str, str]) -> str:
    """Plot each domain's points [N, 2] in its color."""
    axes = _create_axes(xticks=[], yticks=[], frame_on=False)
    for name, points in domains.items():
        axes.scatter(points[:, 0], points[:, 1], s=16, color=colors[name], alpha=0.75, linewidths=0)
    return _encode_chart(axes)


def _create_axes(**options: object) -> Axes:
    return Figure().add_subplot(**options)


def _encode_chart(axes: Axes) -> str:
    stream = io.BytesIO()
    axes.set_position((0.16, 0.16, 0.81, 0.79) if axes.get_frame_on() else (0, 0, 1, 1))
    axes.figure.figure.savefig(stream, format="svg", metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return encode_data_uri("image/svg+xml", stream.getvalue())
