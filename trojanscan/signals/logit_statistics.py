"""ANTIDOTE's statistics of the logits and confidences under stimulation."""

import numpy as np

from trojanscan.signals.summary import Features, standing

TOP = 3
# Logits are rescaled so that the clean winner leads the mean by this much, about as in a trained network.
USUAL_LEAD = 8


def features(logits: np.ndarray, clean: np.ndarray) -> Features:
    """`logits` are (image, position, level, class) and `clean` (image, class). Their scale and shift do not count."""
    logits, clean = (values - values.mean(-1, keepdims=True) for values in (logits.astype(float), clean))
    scale = max(float(clean.max(1).mean()), 1e-30) / USUAL_LEAD
    logits, clean = logits / scale, clean / scale
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    rival = np.arange(clean.shape[1]) != clean.argmax(1)[:, None]
    found = Features()
    for name, values in (("logit", logits), ("confidence", odds / odds.sum(-1, keepdims=True))):
        found.model |= {
            f"logits.{name}_difference": np.ptp(values, axis=2).max(),
            f"logits.{name}_median": np.median(values, 2).max(),
            f"logits.{name}_deviation": values.std(2).max(),
        }
        best = np.sort(values.max((1, 2)), 1)[:, ::-1].mean(0)
        found.model |= {f"logits.{name}_top{k + 1}": best[k] if k < len(best) else np.nan for k in range(TOP)}
    rise = np.where(rival, logits.max((1, 2)) - clean, 0).sum(0) / np.where(rival.any(0), rival.sum(0), np.nan)
    found.classes["logits.rise+"] = standing(rise)
    return found
