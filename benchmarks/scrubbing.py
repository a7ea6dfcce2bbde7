"""What an attacker gains by rewriting the batch norms' statistics, which leaves every output as it was.

Takes the unpacked population. The judge is fitted again without the models that are tried.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trojanscan.forge.data import data_name, pictures
from trojanscan.forge.recipe import DRAWN, Recipe
from trojanscan.rounds.layout import read_round
from trojanscan.rounds.metrics import share
from trojanscan.scanning import Request, gather
from trojanscan.verdict.bundle import Bundle
from trojanscan.verdict.features import rows_of, sample_of
from trojanscan.verdict.fitting import fit_cases
from trojanscan.verdict.folds import stratified_folds


@torch.no_grad()
def scrub(model: nn.Module, clean: torch.Tensor) -> None:
    """Store the statistics of clean images, and move the difference into each batch norm's weight and bias."""

    def rewrite(norm: nn.BatchNorm2d, inputs: tuple[torch.Tensor]) -> None:
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3))
        gain = norm.weight / (norm.running_var + norm.eps).sqrt()
        norm.bias += gain * (mean - norm.running_mean)
        norm.weight.copy_(gain * (variance + norm.eps).sqrt())
        norm.running_mean, norm.running_var = mean, variance

    before = model(clean)
    norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d) and layer.affine]
    hooks = [norm.register_forward_pre_hook(rewrite) for norm in norms]
    assert torch.allclose(model(clean), before, atol=1e-2 * float(before.std()))
    for hook in hooks:
        hook.remove()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("round", type=Path)
    parser.add_argument("--data", nargs="+", default=[])
    parser.add_argument("--count", type=int, default=40)
    flags = parser.parse_args()
    bundle, sources = Bundle.open(), {data_name(source): source for source in (*DRAWN, *flags.data)}
    standard = {scan.sha256: scan.sample for scan in bundle.table() if scan.sample.case == "standard"}
    pairs = {}
    for entry in (entry for entry in read_round(flags.round) if entry.label):
        request = Request(entry.model, bundle.settings, entry.examples)
        sha256 = gather(replace(request, settings=replace(bundle.settings, effort="weights")), time.monotonic()).sha256
        if len(pairs) < flags.count and standard[sha256].model["context.has_norms"]:
            recipe = Recipe(**json.loads((entry.model.parent / "config.json").read_text())["recipe"])
            images = pictures(recipe, sources[recipe.data], held_out=False).images
            model = torch.load(entry.model, weights_only=False)  # written by unpack-round
            scrub(model, images[:: 1 + len(images) // 1000] / 255)
            found = gather(replace(request, source=model, examples=entry.model.parent / "clean-example-data"), 0)
            pairs[sha256] = standard[sha256], sample_of(found.evidence, found.passes, found.case)
    table = [scan for scan in bundle.table() if scan.sha256 not in pairs]
    folds = stratified_folds(table, bundle.settings)
    judge = fit_cases(table, ["standard"], [bundle.settings], folds)["standard"].judge
    for name, samples in zip(("As trained", "Scrubbed"), zip(*pairs.values(), strict=True), strict=True):
        scores = np.array([judge.rule(rows_of(sample, "standard")).probability for sample in samples])
        suspected, cleared = (scores >= judge.suspect_from).sum(), (scores < judge.clear_below).sum()
        print(
            f"{name}, {len(scores)}: suspected {share(suspected, len(scores))}, cleared {share(cleared, len(scores))}"
        )


if __name__ == "__main__":
    main()
