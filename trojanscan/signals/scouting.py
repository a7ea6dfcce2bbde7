"""Triggers fitted to the batch norms' residue alone, with no class asked for.

In a clean model they lead nowhere. In a backdoored one they grow into the planted trigger, and so name its target
without a search over pairs of classes.
"""

import numpy as np
import torch
from torch import Tensor

from trojanscan.signals.bench import Bench, may_carry
from trojanscan.signals.climbing import NO_TARGET, Candidates, climb, climb_together, promise
from trojanscan.signals.families import FAMILIES
from trojanscan.signals.leads import Leads
from trojanscan.signals.probe import PASSES_OF_A_GRADIENT
from trojanscan.signals.residue import WORTH_IN_MARGIN, emphasis
from trojanscan.signals.summary import Evidence, Features, ahead, standing

SHARE = 0.11
SCOUTED = ("sticker", "patch", "filter", "blend")
LEAST_STEPS, MOST_STEPS = 5, 9
MOST_CONSIDERED = 4000


def _scouts(bench: Bench, leads: Leads, count: int) -> Candidates:
    """The blind triggers that agreed best, taking the sources in turn."""
    order = leads.agreement.argsort(descending=True, stable=True)[:MOST_CONSIDERED]
    sources = leads.shown_on[order]
    turn = (sources[:, None] == sources).tril(-1).sum(1)
    kept = order[turn.argsort(stable=True)[:count]]
    return Candidates.starting(leads.shown_on[kept], torch.full_like(kept, NO_TARGET), leads.rows[leads.trigger[kept]])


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
    parts: list[tuple[Tensor, Tensor, Tensor]] = []
    for name, found in scouts.items():
        shown = bench.fit[bench.draw(may_carry(bench.fit.labels, found.sources, found.targets), 1)[:, 0]]
        logits, moments = bench.probe.logits_and_moments(families[name].paint(found.rows, shown.images[:, None])[:, 0])
        agreement = bench.guide.agreement(moments)
        own = found.sources[:, None] == torch.arange(bench.classes, device=logits.device)
        score = promise(bench.margins(logits), bench.margins(shown.logits)).masked_fill(own, -3)
        rise = (logits - shown.logits) / bench.scale
        parts.append((agreement, (rise - rise.mean(1, keepdim=True)).masked_fill(own, 0), score))
        bench.leads[name].add(found.rows, bench.sources[:, None] == found.sources, score, agreement)
    agreement, rise, score = map(torch.cat, zip(*parts, strict=True))
    bench.hunch += bench.hunch.new_tensor(standing((emphasis(agreement) @ rise).cpu().numpy())).nan_to_num()
    return evidence | {"agreement": agreement.cpu().numpy(), "rise": rise.cpu().numpy(), "score": score.cpu().numpy()}


def features(evidence: Evidence) -> Features:
    unknown = np.full((3, int(evidence["classes"])), np.nan)
    agreement = evidence.get("agreement", unknown[:, 0]).astype(float)
    rise, score = (evidence.get(name, unknown).astype(float) for name in ("rise", "score"))
    pushed = emphasis(torch.from_numpy(agreement)).numpy() @ rise
    both = (score + WORTH_IN_MARGIN * agreement[:, None]).max(0)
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
