"""Forward stimuli: coloured stickers, patches, colour filters and noise, tried blind.

One pass speaks for every target at once, so these also rank the candidates of the search.
"""

import numpy as np
import torch
from torch import Tensor

from trojanscan.signals.bench import Bench
from trojanscan.signals.climbing import promise
from trojanscan.signals.families import FAMILIES
from trojanscan.signals.leads import Leads, best_by_source, steered
from trojanscan.signals.residue import emphasis
from trojanscan.signals.summary import Evidence, Features, ahead, largest, standing

SHARES = {"sticker": 0.07, "patch": 0.04, "specks": 0.01, "filter": 0.05, "blend": 0.01}
MOST_TRIGGERS = 1200
CHUNK = 64


def _tried(bench: Bench, images: Tensor) -> tuple[Tensor, Tensor]:
    """The logits, and each image's agreement with the residue."""
    if bench.guide is None:
        return bench.probe.logits(images), images.new_zeros(len(images))
    logits, moments = bench.probe.logits_and_moments(images)
    return logits, bench.guide.agreement(moments)


def _best(score: Tensor, of_source: Tensor, each: int) -> tuple[Tensor, Tensor]:
    """The best score and its trigger, for each source (last row: all) and target."""
    best, tries = best_by_source(score, of_source)
    # A trigger for all sources is as good as it is on its two weakest images.
    weakest = score.masked_fill(score.isinf(), torch.inf).unflatten(0, (-1, each)).topk(2, 1, largest=False).values
    overall = weakest.mean(1).nan_to_num(posinf=-torch.inf).max(0)
    return torch.cat([best, overall.values[None]]), torch.cat([tries // each, overall.indices[None]])


def _try_family(bench: Bench, name: str) -> tuple[dict[str, Tensor], Tensor]:
    """The family's evidence, and what each try gained for each class. Its leads are left on the bench."""
    fit, sources = bench.fit, bench.sources
    family, passes = FAMILIES[name](fit.images.shape[1:], fit.images.device), max(8, int(SHARES[name] * bench.passes))
    each = max(2 if passes < 300 else 3, passes // MOST_TRIGGERS)
    rows = family.random(passes // each, bench.uniform)
    shown = bench.from_each_source(len(rows) * each)
    chunks = zip(rows.split(CHUNK), shown.view(-1, each).split(CHUNK), strict=True)
    tried = [_tried(bench, family.paint(some, fit.images[images]).flatten(0, 1)) for some, images in chunks]
    logits, agreement = map(torch.cat, zip(*tried, strict=True))
    margins, before, labels = bench.margins(logits), bench.margins(fit.logits)[shown], fit.labels[shown]
    foreign = labels[:, None] != torch.arange(bench.classes, device=rows.device)
    score, of_source = promise(margins, before).masked_fill(~foreign, -torch.inf), sources[:, None] == labels

    merit, which = _best(steered(score, agreement - agreement.mean()), of_source, each)
    trigger = torch.arange(len(shown), device=rows.device) // each
    bench.leads[name] = Leads(rows, which, merit, trigger, labels, agreement)
    gain, count = (margins - before) * foreign, foreign.sum(0).clamp_min(1)
    best = _best(score, of_source, each)[0]
    return {
        f"{name}/best": best.masked_fill(best.isinf(), torch.nan),
        f"{name}/gain": gain.sum(0) / count,
        f"{name}/gain_tail": gain.topk(max(1, len(gain) // 20), 0).values.mean(0),
        f"{name}/flips": ((margins > 0) & foreign).sum(0) / count,
    }, gain


def measure(bench: Bench) -> Evidence:
    clean = bench.mean_by_source(bench.margins(bench.fit.logits), bench.fit.labels)
    evidence, gains = {"sources": bench.sources, "clean": clean}, []
    for name in SHARES:
        of_family, gain = _try_family(bench, name)
        evidence |= of_family
        gains.append(gain)
    if bench.guide:
        agreement = torch.cat([bench.leads[name].agreement for name in SHARES])
        evidence["agreement"] = agreement.topk(5).values.mean()
        evidence["agreeing_gain"] = emphasis(agreement) @ torch.cat(gains)
    return {key: value.cpu().numpy() for key, value in evidence.items()}


def features(evidence: Evidence) -> Features:
    found, clean = Features(), evidence["clean"].astype(float)
    own = evidence["sources"][:, None] == np.arange(clean.shape[1])
    found.model["stimuli.clean_margin"] = clean[own].mean()
    found.classes["stimuli.clean_own"] = largest(np.where(own, clean, np.nan), 0)
    found.classes["stimuli.clean_rival"] = standing(largest(np.where(own, np.nan, clean), 0))
    pushed = evidence.get("agreeing_gain", np.full(clean.shape[1], np.nan)).astype(float)
    found.model["norms.stimulus_agreement+"] = float(evidence.get("agreement", np.nan))
    found.classes |= {"norms.stimulus_gain+": pushed, "norms.stimulus_gain_standing+": standing(pushed)}
    for name in SHARES:
        best = evidence[f"{name}/best"].astype(float)
        for scope, values in (("all", best[-1]), ("pair", largest(best[:-1], 0))):
            found.classes[f"stimuli.{name}_{scope}+"] = values
            found.classes[f"stimuli.{name}_{scope}_ahead+"] = ahead(values)
        found.classes[f"stimuli.{name}_gain+"] = standing(evidence[f"{name}/gain"].astype(float))
        found.classes[f"stimuli.{name}_tail+"] = standing(evidence[f"{name}/gain_tail"].astype(float))
        found.classes[f"stimuli.{name}_flips+"] = ahead(evidence[f"{name}/flips"].astype(float))
    return found
