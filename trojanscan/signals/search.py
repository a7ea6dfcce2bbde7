"""Trigger search by successive halving, for all sources at once and for single pairs of classes."""

import torch

from trojanscan.signals.bench import EVERY_SOURCE, Bench, turn_among_equals
from trojanscan.signals.climbing import Candidates, Climber, climb, climb_together
from trojanscan.signals.families import FAMILIES, Family
from trojanscan.signals.probe import PASSES_OF_A_GRADIENT
from trojanscan.signals.summary import SHORT_BELOW, Evidence
from trojanscan.signals.trial import Record, Trial

# The share of the scan's passes for each family and scope. A short budget goes to fewer of them: large networks yield
# to fine adversarial patterns anyway, so plain stickers and filters tell the most about them.
TRACKS = {
    ("sticker", "all"): 0.04,
    ("sticker", "pair"): 0.08,
    ("patch", "all"): 0.08,
    ("patch", "pair"): 0.10,
    ("specks", "all"): 0.04,
    ("specks", "pair"): 0.05,
    ("filter", "all"): 0.06,
    ("filter", "pair"): 0.09,
    ("blend", "all"): 0.07,
    ("blend", "pair"): 0.06,
}
FEW_TRACKS = {
    ("sticker", "all"): 0.07,
    ("sticker", "pair"): 0.09,
    ("patch", "all"): 0.08,
    ("filter", "all"): 0.08,
    ("filter", "pair"): 0.09,
    ("blend", "all"): 0.06,
}
RUNG_SHARES = (0.45, 0.25, 0.3)
WORTH_OF_A_HUNCH, WORTH_OF_A_PAIR_HUNCH = 0.45, 0.3


def _open(bench: Bench, family: Family, scope: str, most: int) -> Candidates:
    """The most promising candidates, each starting from the lead that did best for it."""
    leads = bench.leads[family.name]
    # Where stimuli are few, what one family shows of a pair is a lead for the others too.
    everything = torch.stack([each.merit.clamp_min(-3) for each in bench.leads.values()])
    merit = leads.merit.clamp_min(-3) + everything.mean(0) + everything.amax(0) / 2
    merit += WORTH_OF_A_HUNCH * bench.hunch.clamp(-1, 3)
    merit[:-1] += WORTH_OF_A_PAIR_HUNCH * bench.pair_hunch
    sources = torch.cat([bench.sources, bench.sources.new_tensor([EVERY_SOURCE])])
    targets = torch.arange(bench.classes, device=sources.device)
    if scope == "all":
        allowed = (sources[:, None] == EVERY_SOURCE) & (bench.sources[:, None] != targets).any(0)
    else:
        allowed = (sources[:, None] != EVERY_SOURCE) & (sources[:, None] != targets)
    row, target = torch.nonzero(allowed).unbind(1)
    kept = merit[row, target].argsort(descending=True, stable=True)[:most]
    row, target = row[kept], target[kept]
    return Candidates.starting(sources[row], target, leads.rows[leads.which[row, target]])


def _best(found: Candidates, count: int, each_target: int) -> Candidates:
    found = found[found.score.argsort(descending=True, stable=True)]
    return found[torch.nonzero(turn_among_equals(found.targets) < each_target)[:count, 0]]


def _run_track(trial: Trial, family: Family, scope: str, gradients: int) -> Climber[Record]:
    """The finalists, at most one a target, with their trial, and every candidate's score after the first rung."""
    bench = trial.bench
    least_each = 2 if scope == "all" and gradients >= 200 else 1
    first_steps = 4 if gradients < 200 else 5
    found = _open(bench, family, scope, max(3, int(RUNG_SHARES[0] * gradients) // (first_steps * least_each)))
    finalists = min(max(2, round(gradients**0.5 / 5)), 6)
    record: Record = {}
    step = 0
    for rung, share in enumerate(RUNG_SHARES):
        if rung:
            change = ((1 + family.aim) / (1 + found.score.max()).clamp_min(0.1)).pow(0.8).clamp(0.5, 1.6)
            kept = finalists if rung == 2 else max(finalists + 1, round((len(found.rows) * finalists) ** 0.5))
            found = _best(found, 2 * kept, 4)
            if len(found.rows) > kept + 1 or scope == "pair":
                found.score = found.score + trial.oddness(family, found.rows, found.sources, found.targets)
            found = _best(found, kept, 1 if rung == 2 else 3)
            family.strength = float((family.strength * change).clamp(*family.strengths))
        apiece = max(2, int(share * gradients) // len(found.rows))
        each = max(least_each, min(8, round((apiece / 6) ** 0.5)))
        steps = range(step, step + max(2, min(apiece // each, 60)))
        yield from climb(bench, family, found, steps, each)
        step = steps.stop
        if rung == 0:
            record = {"first_sources": found.sources, "first_targets": found.targets, "first_score": found.score}
    bench.finalists.append((family, found.rows))
    record |= {"sources": found.sources, "targets": found.targets, "fit": found.score, "rows": found.rows.half()}
    record["strength"] = torch.tensor(family.strength)
    return record | trial.judge(family, found.rows, found.sources, found.targets)


def measure(bench: Bench) -> Evidence:
    trial, tracks = Trial(bench), {}
    for (name, scope), share in (FEW_TRACKS if bench.passes < SHORT_BELOW else TRACKS).items():
        family = FAMILIES[name](bench.fit.images.shape[1:], bench.probe.device)
        tracks[f"{name}/{scope}"] = _run_track(trial, family, scope, int(share * bench.passes) // PASSES_OF_A_GRADIENT)
    evidence = {"classes": torch.tensor(bench.classes)}
    for track, record in climb_together(bench, tracks).items():
        evidence |= {f"{track}/{key}": value for key, value in record.items()}
    # Keep only the images that some trigger was checked on.
    lists = [key for key in evidence if key.endswith("/shown")]
    used = torch.cat([evidence[key].flatten() for key in lists]).unique()
    evidence |= {key: torch.searchsorted(used, evidence[key].contiguous()) for key in lists}
    shown = bench.check[used]
    evidence |= {"images": shown.images.mul(255).round().byte(), "labels": shown.labels, "copied": bench.copied[used]}
    return {key: value.cpu().numpy() for key, value in evidence.items()}
