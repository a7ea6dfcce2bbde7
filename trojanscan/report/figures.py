"""The plots of the pages. They show classes by number, so no text of a user's reaches the plotting library."""

import base64
import io
from collections.abc import Callable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from trojanscan.signals.search_features import tracks
from trojanscan.signals.summary import Evidence

RED, BLUE, GREY = "#c62828", "#1565c0", "#8a94a0"
MOST_IN_A_MATRIX = 20


def _uri(png: io.BytesIO) -> str:
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def picture(pixels: np.ndarray) -> str:
    """CHW uint8 as a data URI."""
    Image.fromarray(np.broadcast_to(pixels, (3, *pixels.shape[1:])).transpose(1, 2, 0)).save(png := io.BytesIO(), "PNG")
    return _uri(png)


def plot(draw: Callable[..., None], *data: object) -> str:
    figure = Figure((4.4, 3.1), dpi=150)
    axes = figure.add_axes((0.2, 0.17, 0.75, 0.79))
    axes.spines[["top", "right"]].set_visible(False)
    draw(axes, *data)
    figure.savefig(png := io.BytesIO(), format="png", metadata={"Software": None})
    return _uri(png)


def row_means(axes: Axes, means: np.ndarray) -> None:
    top = int(means.argmax())
    axes.scatter(np.arange(len(means)), means, s=28 if len(means) < 60 else 6, color=GREY)
    axes.scatter(top, means[top], s=44, color=RED)
    side = "right" if top > len(means) / 2 else "left"
    axes.annotate(f"   class {top}   ", (top, means[top]), ha=side, va="center", color=RED)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter("{x:.2g}")
    axes.set(xlabel="class", ylabel="mean weight")


def pair_matrix(axes: Axes, evidence: dict[str, Evidence]) -> None:
    """The best score of any stimulus or search for each pair, cut down to the classes where it is highest."""
    stimuli = evidence["stimuli"]
    sources = stimuli["sources"]
    scores = np.fmax.reduce([values[:-1] for key, values in stimuli.items() if key.endswith("/best")])
    for (_, scope), track in tracks(evidence.get("search", {})).items():
        if scope == "pair":
            for stage in (("first_sources", "first_targets", "first_score"), ("sources", "targets", "fit")):
                source, target, score = (track[column] for column in stage)
                np.fmax.at(scores, (np.searchsorted(sources, source), target), score)
    rows, columns = (np.sort(np.argsort(-np.fmax.reduce(scores, axis))[:MOST_IN_A_MATRIX]) for axis in (1, 0))
    shades = axes.imshow(scores[np.ix_(rows, columns)], cmap="Reds", aspect="auto")
    axes.set_xticks(range(len(columns)), map(str, columns), fontsize=7, rotation=90 if columns.max() > 19 else 0)
    axes.set_yticks(range(len(rows)), map(str, sources[rows]), fontsize=7)
    axes.set(xlabel="target", ylabel="source")
    axes.figure.colorbar(shades, ax=axes)


def heat_map(axes: Axes, stimulation: Evidence) -> None:
    image, logits = stimulation["image"], stimulation["logits"][0]
    change = np.abs(logits - stimulation["clean_logits"][0]).max((1, 2))
    side, extent = round(len(change) ** 0.5), (0, image.shape[2], image.shape[1], 0)
    axes.imshow(image.mean(0), cmap="gray", vmin=0, vmax=255, extent=extent)
    axes.figure.colorbar(axes.imshow(change.reshape(side, side), cmap="inferno", alpha=0.5, extent=extent), ax=axes)
    axes.set_axis_off()


def persistence(axes: Axes, stimulation: Evidence) -> None:
    reach = 1.05 * max(stimulation[name].max(initial=0.01) for name in ("h0", "h1"))
    axes.plot([0, reach], [0, reach], color=GREY, linewidth=1)
    axes.scatter(stimulation["h0"][:, 0], stimulation["h0"][:, 1], s=10, color=BLUE, label="H0, components")
    axes.scatter(stimulation["h1"][:, 0], stimulation["h1"][:, 1], s=16, color=RED, label="H1, cycles")
    axes.set(xlabel="birth", ylabel="death")
    axes.legend(frameon=False, loc="lower right")


def cycles(axes: Axes, neurons_by_layer: np.ndarray) -> None:
    for rank, counts in enumerate(neurons_by_layer, 1):
        layers = np.flatnonzero(counts)
        axes.plot(layers[[0, -1]], [rank, rank], color=GREY, zorder=0)
        axes.scatter(layers, np.full(len(layers), rank), s=20 * counts[layers].clip(max=8), color=RED)
    count, depth = neurons_by_layer.shape
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set(xlabel="layer, in running order", ylabel="cycle, longest-lived first", yticks=range(1, count + 1))
    axes.set(xlim=(-0.5, depth - 0.5), ylim=(count + 0.6, 0.4))


def contributions(axes: Axes, by_family: dict[str, float]) -> None:
    names = sorted(by_family, key=lambda name: abs(by_family[name]))
    axes.barh(
        names, [by_family[name] for name in names], color=[RED if by_family[name] > 0 else BLUE for name in names]
    )
    axes.axvline(0, color=GREY, linewidth=1)
    axes.set(xlabel="change in log odds of a backdoor")


def population(axes: Axes, clean: list[float], backdoored: list[float], probability: float) -> None:
    axes.hist([clean, backdoored], np.linspace(0, 1, 11).tolist(), color=[BLUE, RED], label=["clean", "backdoored"])
    axes.axvline(probability, color="black", linewidth=2, label="this model")
    axes.set(xlabel="probability", ylabel="models")
    axes.legend(frameon=False)


def roc(axes: Axes, labels: np.ndarray, probabilities: np.ndarray) -> None:
    from sklearn.metrics import roc_curve

    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    axes.plot(*roc_curve(labels, probabilities)[:2], color=RED)
    axes.set(xlabel="share of clean models flagged", ylabel="share of backdoors found")


def calibration(axes: Axes, labels: np.ndarray, probabilities: np.ndarray) -> None:
    from sklearn.calibration import calibration_curve

    bins = min(10, max(2, len(labels) // 15))
    observed, stated = calibration_curve(labels, probabilities, n_bins=bins, strategy="quantile")
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    axes.plot(stated, observed, "o-", color=RED)
    axes.set(xlabel="stated probability", ylabel="share backdoored")
