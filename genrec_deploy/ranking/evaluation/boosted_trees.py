"""Trains scikit-learn's gradient-boosted trees on a ranker's data, as a baseline."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import TargetEncoder

from genrec_deploy.core.logging import log_info
from genrec_deploy.core.schema import Json
from genrec_deploy.data.ragged import sample_indices
from genrec_deploy.ranking.data.splits import Samples, select_split
from genrec_deploy.ranking.evaluation.metrics import compute_auc
from genrec_deploy.ranking.evaluation.tree_features import TreeFeatures

MAX_TRAINING_ROWS = 1_000_000  # of a larger training split, a seeded sample of requests is used
MAX_TREE_COUNT = 1000  # training stops early when a held-out tenth of the rows no longer improves
LEARNING_RATE = 0.05
MIN_LEAF_ROWS = 100
L2_REGULARIZATION = 10
MIN_CLASS_ROWS = 10  # each fold of the target encoding, and the held-out tenth, needs both classes


def evaluate_boosted_trees(eval_set: Samples) -> Json:
    """Fit a model for each label on the training split of the log of `eval_set`, and return its AUC on `eval_set`.

    The AUC is None for a label that has too few training rows of one class.
    """
    encoded_log = eval_set.encoded_log
    all_samples = select_split(encoded_log, "training")
    features = TreeFeatures(all_samples, all_samples.get_candidate_rows())
    max_requests = int(MAX_TRAINING_ROWS / all_samples.mean_candidate_count)
    samples = Samples(encoded_log, "training", sample_indices(all_samples.request_indices, max_requests))
    training_labels = encoded_log.labels[samples.get_candidate_rows()]
    eval_labels = encoded_log.labels[eval_set.get_candidate_rows()]
    log_info(f"training boosted trees on {len(training_labels):,} rows")
    training_numbers, training_categories = features.build_matrices(samples)
    eval_numbers, eval_categories = features.build_matrices(eval_set)
    is_informative = np.fmax.reduce(training_numbers) > np.fmin.reduce(training_numbers)

    auc_by_label: Json = dict.fromkeys(encoded_log.tables.schema.labels)
    for label, targets, eval_targets in zip(auc_by_label, training_labels.T, eval_labels.T, strict=True):
        if np.bincount(targets, minlength=2).min() < MIN_CLASS_ROWS:
            continue
        # `fit_transform` encodes each fold with the others' labels, so that a row's own label is not in its features.
        encoder = TargetEncoder(target_type="binary", cv=StratifiedKFold(shuffle=True, random_state=0))
        inputs = np.hstack([training_numbers[:, is_informative], encoder.fit_transform(training_categories, targets)])
        eval_inputs = np.hstack([eval_numbers[:, is_informative], encoder.transform(eval_categories)])
        trees = HistGradientBoostingClassifier(
            learning_rate=LEARNING_RATE,
            max_iter=MAX_TREE_COUNT,
            min_samples_leaf=MIN_LEAF_ROWS,
            l2_regularization=L2_REGULARIZATION,
            early_stopping=True,
            random_state=0,
        )
        auc_by_label[label] = compute_auc(trees.fit(inputs, targets).decision_function(eval_inputs), eval_targets)
    return auc_by_label
