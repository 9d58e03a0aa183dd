"""Stock TabPFNClassifier against a random forest: python -m benchmarks.classifier [ENCODER ...].

The tables are those that scikit-learn and statsmodels ship. A numeric target is cut at its median.
"""

import argparse

import numpy as np
import pandas as pd
import statsmodels.datasets
from sklearn import datasets
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from tabpfn import TabPFNClassifier

from probekit.models.registry import CHECKPOINTS

MAX_ROW_COUNT, MAX_CLASS_COUNT, FOLD_COUNT = 500, 10, 3
SKLEARN_TABLES = ("iris", "wine", "breast_cancer", "digits", "diabetes")
STATSMODELS_TARGETS = {
    "anes96": "vote",
    "ccard": "OWNRENT",
    "fair": "affairs",
    "modechoice": "choice",
    "randhie": "mdvis",
    "spector": "GRADE",
    "star98": "NABOVE",
}


def load_tables():
    """Yield each table's name, inputs [rows, columns] and targets [rows]."""
    for name in SKLEARN_TABLES:
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    for name, target in STATSMODELS_TARGETS.items():
        frame = getattr(statsmodels.datasets, name).load_pandas().data
        yield name, frame.drop(columns=target).to_numpy(float), frame[target].to_numpy()


def score_classifier(classifier, inputs, targets):
    """Return the mean one-against-rest AUROC over stratified folds."""
    if len(np.unique(targets)) > MAX_CLASS_COUNT:
        targets = targets > np.median(targets)
    rows = np.random.default_rng(0).permutation(len(targets))[:MAX_ROW_COUNT]
    options = {"cv": StratifiedKFold(FOLD_COUNT), "scoring": "roc_auc_ovr", "error_score": "raise"}
    return cross_val_score(classifier, inputs[rows], targets[rows], **options).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("encoders", nargs="*", default=["small", "mini"], help="Names or paths.")
    classifiers = {"random forest": RandomForestClassifier(random_state=0)} | {
        name: TabPFNClassifier(model_path=CHECKPOINTS[name]() if name in CHECKPOINTS else name)
        for name in parser.parse_args().encoders
    }
    scores = pd.DataFrame(
        {
            table: {name: score_classifier(each, *arrays) for name, each in classifiers.items()}
            for table, *arrays in load_tables()
        }
    )
    print(scores.assign(mean=scores.mean(axis=1)).T.round(3).to_string())


if __name__ == "__main__":
    main()
