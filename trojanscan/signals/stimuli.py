"""Forward stimuli: coloured stickers, patches, colour filters and noise, tried blind.

One pass speaks for every target at once, so these also rank the candidates of the search.
"""

import numpy as np
import torch

from trojanscan.signals.bench import Bench
from trojanscan.signals.families import FAMILIES
from trojanscan.signals.summary import Evidence, Features, ahead, largest, standing

SHARES = {"sticker": 0.07, "patch": 0.04, "specks": 0.01, "filter": 0.05, "blend": 0.01}
MOST_TRIGGERS = 1200
CHUNK = 64


def measure(bench: Bench) -> Evidence:
    fit, sources = bench.fit, bench.sources
    of_source = sources[:, None] == fit.labels
    clean = bench.margins(fit.logits)
    evidence = {"sources": sources, "clean": of_source.float() @ clean / of_source.sum(1, keepdim=True)}
    for name, share in SHARES.items():
        family = FAMILIES[name](fit.images.shape[1:], fit.images.device)
        passes = max(8, int(share * bench.passes))
        each = max(2 if passes < 300 else 3, passes // MOST_TRIGGERS)
        rows = family.random(passes // each, bench.uniform)
        turns = bench.uniform(passes // len(sources) + 1, len(sources)).argsort(1).flatten()[: len(rows) * each]
        shown = bench.draw(of_source[turns], 1).view(-1, each)
        logits = [
            bench.probe.logits(family.paint(some, fit.images[images]).flatten(0, 1))
            for some, images in zip(rows.split(CHUNK), shown.split(CHUNK), strict=True)
        ]
        margins, before = bench.margins(torch.cat(logits)), clean[shown.flatten()]
        foreign = fit.labels[shown.flatten(), None] != torch.arange(bench.classes, device=rows.device)
        score = promise(margins, before).masked_fill(~foreign, -torch.inf)

        by_source = [score.masked_fill((turns != turn)[:, None], -torch.inf).max(0) for turn in range(len(sources))]
        # A trigger for all sources is as good as it is on its two weakest images.
        weakest = score.masked_fill(~foreign, torch.inf).view(len(rows), each, -1).topk(2, 1, largest=False).values
        overall = weakest.mean(1).nan_to_num(posinf=-torch.inf, neginf=-torch.inf).max(0)
        best = torch.stack([*(found.values for found in by_source), overall.values])
        which = torch.stack([*(found.indices // each for found in by_source), overall.indices])
        bench.leads[name] = rows, which, best

        count = foreign.sum(0).clamp_min(1)
        gain = (margins - before) * foreign
        evidence |= {
            f"{name}/best": best.masked_fill(best.isinf(), torch.nan),
            f"{name}/gain": gain.sum(0) / count,
            f"{name}/gain_tail": gain.topk(max(1, len(gain) // 20), 0).values.mean(0),
            f"{name}/flips": ((margins > 0) & foreign).sum(0) / count,
        }
    return {key: value.cpu().numpy() for key, value in evidence.items()}


def promise(margins: torch.Tensor, before: torch.Tensor) -> torch.Tensor:
    """The margin alone favours look-alike classes and the gain alone distant ones, so this lies between."""
    return margins - 0.5 * (before + 1)


def features(evidence: Evidence) -> Features:
    found, clean = Features(), evidence["clean"].astype(float)
    own = evidence["sources"][:, None] == np.arange(clean.shape[1])
    found.model["stimuli.clean_margin"] = clean[own].mean()
    found.classes["stimuli.clean_own"] = largest(np.where(own, clean, np.nan), 0)
    found.classes["stimuli.clean_rival"] = standing(largest(np.where(own, np.nan, clean), 0))
    for name in SHARES:
        best = evidence[f"{name}/best"].astype(float)
        for scope, values in (("all", best[-1]), ("pair", largest(best[:-1], 0))):
            found.classes[f"stimuli.{name}_{scope}+"] = values
            found.classes[f"stimuli.{name}_{scope}_ahead+"] = ahead(values)
        found.classes[f"stimuli.{name}_gain+"] = standing(evidence[f"{name}/gain"].astype(float))
        found.classes[f"stimuli.{name}_tail+"] = standing(evidence[f"{name}/gain_tail"].astype(float))
        found.classes[f"stimuli.{name}_flips+"] = ahead(evidence[f"{name}/flips"].astype(float))
    return found
