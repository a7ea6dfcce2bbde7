"""Whether the training settings of packed models predict their labels. An AUC near .5 says that they do not."""

import argparse
from dataclasses import asdict
from pathlib import Path

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from trojanscan.forge.population import about
from trojanscan.rounds.metrics import auc

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packed", type=Path)
    facts = [about(path) for path in sorted(parser.parse_args().packed.glob("*.npz"))]
    settings = [asdict(recipe) | {"seed": recipe.seed % 12, "decoy": str(recipe.decoy)} for recipe, _, _ in facts]
    labels = np.array([bool(attack.backdoors) for _, attack, _ in facts], int)
    for learner in (LogisticRegression(), RandomForestClassifier(300, min_samples_leaf=3, random_state=0)):
        pipeline = make_pipeline(DictVectorizer(sparse=False), StandardScaler(), learner)
        scores = cross_val_predict(pipeline, settings, labels, cv=5, method="predict_proba")[:, 1]
        print(
            f"{type(learner).__name__}: AUC {auc(labels, scores)} on {len(labels)} models ({labels.sum()} backdoored)"
        )
