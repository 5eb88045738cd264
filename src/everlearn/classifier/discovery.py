"""Finding groups of similar inputs that fit none of a head's labels."""

from collections.abc import Sequence

import numpy as np
import torch
from sklearn.cluster import AgglomerativeClustering
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer
from torch import Tensor

from everlearn.classifier.head import Head
from everlearn.classifier.model import ClassifierModel
from everlearn.results import Group

_MIN_GROUP_ROWS = 5
_MAX_CLUSTERED_ROWS = 10_000  # the least familiar ones. Clustering takes memory for every pair
# These were chosen on development rows. A share stands for that quantile of the learned rows' familiarity.
_CANDIDATE_SHARE = 0.2  # inputs below it are clustered
_FAR_SHARE = 0.01  # a cluster whose median is below it fits no label, however confident the head is
_MAX_CONFIDENCE = 0.9  # a cluster with a higher mean confidence is an unusual part of a label
_MAX_DISTANCE = 1.1  # between the inputs of a cluster, over the distance between the rows of a learned label
_N_KEYWORDS = 5
_CHUNK = 2048


def find_groups(model: ClassifierModel, head: Head, texts: Sequence[str], vectors: Tensor) -> list[Group]:
    """Cluster the less familiar inputs, and return the clusters that no label suits, largest first.

    Abstention alone would miss the half of a new topic's inputs that resemble some label.
    """
    outputs = [head(chunk, model.features(chunk)) for chunk in vectors.split(_CHUNK)]
    familiarities = torch.cat([output.familiarity for output in outputs])
    confidences, answers = torch.cat([output.probabilities for output in outputs]).max(dim=1)
    order = familiarities.argsort(stable=True)[:_MAX_CLUSTERED_ROWS]
    rows = order[familiarities[order] < head.threshold(_CANDIDATE_SHARE)].sort().values
    if len(rows) < _MIN_GROUP_ROWS:
        return []
    max_distance = _MAX_DISTANCE * head.within_label_distance()
    clustering = AgglomerativeClustering(None, metric="cosine", linkage="average", distance_threshold=max_distance)
    cluster_of, far = torch.as_tensor(clustering.fit_predict(vectors[rows].numpy())), head.threshold(_FAR_SHARE)
    clusters = [
        members.tolist()
        for members in (rows[cluster_of == cluster] for cluster in cluster_of.unique())
        if len({texts[row] for row in members.tolist()}) >= _MIN_GROUP_ROWS
        if confidences[members].mean() < _MAX_CONFIDENCE or familiarities[members].median() < far
    ]
    clusters.sort(key=lambda members: (-len(members), members[0]))
    return [
        Group(rows=members, keywords=keywords, nearest_label=head.labels[int(answers[members].mode().values)])
        for members, keywords in zip(clusters, _keywords(texts, clusters), strict=True)
    ]


def _keywords(texts: Sequence[str], clusters: Sequence[Sequence[int]]) -> list[list[str]]:
    """Return the words that are in many of each cluster's texts, and in few of the others."""
    vectorizer = CountVectorizer(binary=True, stop_words=list(ENGLISH_STOP_WORDS), token_pattern=r"\b[^\W\d]{2,}\b")
    if not clusters or not any(map(vectorizer.build_analyzer(), texts)):
        return [[] for _ in clusters]
    counts, words = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
    overall, keywords = np.asarray(counts.sum(axis=0))[0], []
    for members in clusters:
        inside = np.asarray(counts[members].sum(axis=0))[0]
        scores = inside**2 / overall * (inside > 1)  # the word's recall of the cluster, times its precision
        keywords.append(
            [str(words[index]) for index in np.argsort(-scores, kind="stable")[:_N_KEYWORDS] if scores[index]]
        )
    return keywords
