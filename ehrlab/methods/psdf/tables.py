"""The tables that describe a fitted PsDF model: its network, and each explained patient's nearest neighbors."""

from typing import Any

import numpy as np

from ehrlab.core.arrays import Bools, Floats, Texts
from ehrlab.core.table_schema import TableSchema
from ehrlab.methods.predictor import Predictor, Table
from ehrlab.models import PsDF
from ehrlab.sampling.sample import Sample

SCREENING = TableSchema("screening", "The features that screening kept.", ("method", "part", "feature", "domain"))
SCREENING_COUNTS = TableSchema(
    "screening_counts",
    "The number of each domain's features that the lasso, the forest and either selected, and that the model kept.",
    ("method", "part", "domain", "candidates", "screened", "lasso", "forest", "either", "kept"),
)
PANEL = TableSchema(
    "panel", "The t-score of each patient in the reference panel.", ("method", "part", "patient_id", "case", "t_score")
)
NETWORK = TableSchema(
    "network",
    "The fused network, averaged over bands of patients.",
    ("method", "part", "row", "column", "similarity", "case"),
)
SIMILAR = TableSchema(
    "similar",
    "The most similar training patients of each explained patient.",
    ("method", "part", "patient_id", "rank", "similar_id", "case", "similarity", "shared"),
)
NEIGHBOR_COUNT = 10
_MAX_SHARED_FEATURES = 4
_MIN_SHARED_DEVIATION = 0.5  # SDs from the panel's mean


def count_features_by_domain(domains: Texts, masks: dict[str, Bools]) -> Table:
    """Count the features of each domain in each of ``masks``, which are keyed by column name."""
    names, domain_indices = np.unique(domains, return_inverse=True)
    counts = {name: np.bincount(domain_indices[mask], minlength=len(names)) for name, mask in masks.items()}
    return {"domain": names.tolist(), **counts}


def tabulate_similar_patients(predictor: Predictor, sample: Sample) -> dict[str, Table]:
    """Tabulate the most similar panel members of each patient in ``sample``. Return {} unless the model is a PsDF."""
    model = predictor.model
    if not isinstance(model, PsDF) or not model.networks_:
        return {}
    matrix, panel = predictor.design.build_matrix(sample), predictor.tables[PANEL]
    similarity = model.compute_similarities(matrix)
    neighbor_indices = np.argsort(-similarity, axis=1, kind="stable")[:, :NEIGHBOR_COUNT]
    patient_indices, rank = np.indices(neighbor_indices.shape).reshape(2, -1)

    features, networks = predictor.design.features, model.networks_
    names = [features[column].name for network in networks for column in network.columns]
    patient_z_scores = np.hstack([(matrix[:, network.columns] - network.mean) / network.sd for network in networks])
    panel_z_scores = np.hstack([network.points for network in networks])
    is_binary: Any = np.isin(
        np.hstack([network.points * network.sd + network.mean for network in networks]).round(9), (0, 1)
    ).all(axis=0)

    def describe_shared_features(patient: Floats, neighbors: Floats) -> list[str]:
        products = patient * neighbors
        # A binary feature is shared only if both patients have it.
        is_large = np.where(is_binary, patient > 0, np.minimum(abs(patient), abs(neighbors)) > _MIN_SHARED_DEVIATION)
        is_shared = (products > 0) & is_large
        top_indices = np.argsort(-products * is_shared, kind="stable")[:, :_MAX_SHARED_FEATURES]
        return [
            "; ".join(
                ("" if is_binary[index] else "high " if patient[index] > 0 else "low ") + names[index]
                for index in indices[:shared_count]
            )
            for indices, shared_count in zip(top_indices.tolist(), is_shared.sum(axis=1).tolist(), strict=True)
        ]

    similar = {
        "patient_id": sample.ids[patient_indices].tolist(),
        "rank": rank + 1,
        "similar_id": [panel["patient_id"][index] for index in neighbor_indices.ravel()],
        "case": panel["case"][neighbor_indices.ravel()],
        "similarity": similarity[patient_indices, neighbor_indices.ravel()],
        "shared": [
            text
            for patient, indices in zip(patient_z_scores, neighbor_indices, strict=True)
            for text in describe_shared_features(patient, panel_z_scores[indices])
        ],
    }
    return {SIMILAR: similar}


def tabulate_network(model: PsDF, training: Sample) -> dict[str, Table]:
    rows = model.panel_
    panel = {
        "patient_id": training.ids[rows].tolist(),
        "case": training.outcomes.is_case[rows],
        "t_score": model.training_t_scores_[rows].mean(axis=1),
    }
    row, column = np.indices(model.overview_.shape).reshape(2, -1)
    network = {"row": row, "column": column, "similarity": model.overview_.ravel(), "case": model.overview_cases_[row]}
    return {PANEL: panel, NETWORK: network}
