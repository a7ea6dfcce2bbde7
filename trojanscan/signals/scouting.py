"""Triggers fitted to the batch norms' residue alone, with no class asked for.

In a clean model they lead nowhere. In a backdoored one they grow into the planted trigger, and so name its target
without a search over pairs of classes.
"""

import numpy as np
import torch
from torch import Tensor

from trojanscan.signals.bench import Bench, may_carry, turn_among_equals
from trojanscan.signals.climbing import NO_TARGET, Candidates, climb, climb_together, promise
from trojanscan.signals.families import FAMILIES, Family
from trojanscan.signals.leads import Leads, steered
from trojanscan.signals.probe import PASSES_OF_A_GRADIENT
from trojanscan.signals.residue import emphasis
from trojanscan.signals.summary import Evidence, Features, ahead, standing

SHARE, TOUR_SHARE = 0.11, 0.027
SCOUTED = ("sticker", "patch", "filter", "blend")
LEAST_STEPS, MOST_STEPS = 5, 9
MOST_CONSIDERED, MOST_TOURISTS = 4000, 3


def _scouts(bench: Bench, leads: Leads, count: int) -> Candidates:
    """The blind triggers that agreed best, taking the sources in turn."""
    order = leads.agreement.argsort(descending=True, stable=True)[:MOST_CONSIDERED]
    kept = order[turn_among_equals(leads.shown_on[order]).argsort(stable=True)[:count]]
    return Candidates.starting(leads.shown_on[kept], torch.full_like(kept, NO_TARGET), leads.rows[leads.trigger[kept]])


def _try(bench: Bench, family: Family, rows: Tensor, shown: Tensor) -> dict[str, Tensor]:
    """What each trigger does on its one image. The tries join the bench's leads."""
    clean = bench.fit[shown]
    logits, moments = bench.probe.logits_and_moments(family.paint(rows, clean.images[:, None])[:, 0])
    assert bench.guide
    agreement = bench.guide.agreement(moments)
    own = clean.labels[:, None] == torch.arange(bench.classes, device=logits.device)
    score = promise(bench.margins(logits), bench.margins(clean.logits)).masked_fill(own, -3)
    rise = (logits - clean.logits) / bench.scale
    bench.leads[family.name].add(rows, bench.sources[:, None] == clean.labels, score, agreement)
    rise = (rise - rise.mean(1, keepdim=True)).masked_fill(own, 0)
    return {"agreement": agreement, "rise": rise, "score": score}


def measure(bench: Bench) -> Evidence:
    """Also adds the triggers to the bench's leads, and their favourite to its hunch."""
    evidence = {"classes": np.array(bench.classes)}
    if bench.guide is None:
        return evidence
    gradients = int(SHARE * bench.passes) // PASSES_OF_A_GRADIENT // len(SCOUTED)
    steps = int(np.clip(gradients // len(bench.sources), LEAST_STEPS, MOST_STEPS))
    scouts = {name: _scouts(bench, bench.leads[name], max(2, gradients // steps)) for name in SCOUTED}
    families = {name: FAMILIES[name](bench.images.shape[1:], bench.probe.device) for name in SCOUTED}
    climb_together(bench, {name: climb(bench, families[name], scouts[name], range(steps), 1) for name in SCOUTED})
    stops = int(TOUR_SHARE * bench.passes) // len(SCOUTED)
    tourists = min(max(1, stops // (2 * len(bench.sources))), MOST_TOURISTS)
    parts = []
    for name, found in scouts.items():
        home = bench.draw(may_carry(bench.fit.labels, found.sources, found.targets), 1)[:, 0]
        at_home = _try(bench, families[name], found.rows, home)
        # A trigger agrees on any class's images, but may only work on one's. So the best visit them all.
        best = at_home["agreement"].argsort(descending=True)[:tourists].repeat_interleave(stops // tourists)
        parts += [at_home, _try(bench, families[name], found.rows[best], bench.from_each_source(len(best)))]
    tries = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
    pushed = emphasis(tries["agreement"]) @ tries["rise"]
    bench.hunch += bench.hunch.new_tensor(standing(pushed.cpu().numpy())).nan_to_num()
    return evidence | {key: value.cpu().numpy() for key, value in tries.items()}


def features(evidence: Evidence) -> Features:
    unknown = np.full((3, int(evidence["classes"])), np.nan)
    agreement = evidence.get("agreement", unknown[:, 0]).astype(float)
    rise, score = (evidence.get(name, unknown).astype(float) for name in ("rise", "score"))
    pushed = emphasis(torch.from_numpy(agreement)).numpy() @ rise
    both = steered(score, agreement).max(0)
    classes = {
        "rise": pushed,
        "rise_standing": standing(pushed),
        "rise_ahead": ahead(pushed),
        "mean_rise": rise.mean(0),
        "margin": score.max(0),
        "merit": both,
        "merit_ahead": ahead(both),
    }
    model = {"scouting.agreement+": np.sort(agreement)[-3:].mean()}
    return Features(model, {f"scouting.{name}+": values for name, values in classes.items()})
