"""Two-stage recommendation: a retrieval model proposes candidates, and a ranker orders them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from genrec_deploy.core.errors import InputError, RequestError, format_value, suggest_choices
from genrec_deploy.core.schema import Json
from genrec_deploy.data.requests.parsing import check_batch
from genrec_deploy.ranking.inference.predictor import Ranker
from genrec_deploy.retrieval.inference.predictor import Retriever
from genrec_deploy.retrieval.inference.request_options import FILTER_FIELDS, check_k
from genrec_deploy.retrieval.inference.requests import EXAMPLE_REQUEST

RETRIEVAL_FIELDS = ("user", "exclude_seen", *FILTER_FIELDS)
RANKING_FIELDS = ("id", "history", "profile", "time")
OPTION_FIELDS = ("k", "candidate_count", "label_weights")
REQUEST_FIELDS = (*RANKING_FIELDS, *RETRIEVAL_FIELDS, *OPTION_FIELDS)


class _Options(NamedTuple):
    k: int
    candidate_count: int
    label_weights: Mapping[str, float]


class Recommender:
    """Retrieves candidates and ranks them in one call. It is safe to call from several threads.

    Example:
        >>> recommender = genrec_deploy.Recommender(genrec_deploy.load("student"), genrec_deploy.load("ranker"))
        >>> responses = recommender.predict([{"history": ["17", "4"]}], k=10, label_weights={"click": 1})
    """

    def __init__(self, retriever: Retriever, ranker: Ranker) -> None:
        """Raise InputError unless the arguments are a loaded retrieval model and a loaded ranker, in that order."""
        if not (isinstance(retriever, Retriever) and isinstance(ranker, Ranker)):
            raise InputError("Recommender takes a retrieval model and then a ranker, each as `load` returns it.")
        self.retriever = retriever
        self.ranker = ranker

    def predict(
        self,
        requests: Sequence[Mapping[str, Any]],
        k: int | None = None,
        candidate_count: int | None = None,
        label_weights: Mapping[str, float] | None = None,
        exclude_seen: bool = False,
    ) -> list[Json]:
        """Return the best items for each request.

        Args:
            requests: Ranking requests without "candidates". Each may also have a retrieval request's "user" and
                filters, and its own value for any of the other arguments.
            k: The maximum number of items in a response. The default is 10, or `candidate_count` if that is smaller.
            candidate_count: The number of items to retrieve and rank. The default is the retriever's beam width.
            label_weights: Items are ordered by the weighted sum of their labels' probabilities. The default is the
                ranker's first label alone.
            exclude_seen: Whether to omit the items in a request's history.

        Returns:
            For each request, a ranking response whose "items" are best first, with their "scores" by label.

        Raises:
            InputError: An argument is invalid, or a request is malformed.
            NonFiniteScoresError: A model produced a NaN or an infinite score.
        """
        call_options = {"k": k, "candidate_count": candidate_count, "label_weights": label_weights}
        self._resolve_options(**call_options)
        check_batch(requests, EXAMPLE_REQUEST)
        options = []
        retrieval_requests = []
        for index, request in enumerate(requests):
            try:
                _check_fields(request)
                options.append(self._resolve_options(**call_options | _select_fields(request, OPTION_FIELDS)))
            except InputError as error:
                raise RequestError(index, str(error)) from None
            retrieval_requests.append(_build_retrieval_request(request, options[-1].candidate_count))

        retrieved = self.retriever.predict(retrieval_requests, exclude_seen=exclude_seen)
        ranking_requests = [
            _select_fields(request, RANKING_FIELDS) | {"candidates": response["items"]}
            for request, response in zip(requests, retrieved, strict=True)
        ]
        return list(map(_build_response, options, retrieved, self.ranker.predict(ranking_requests)))

    def _resolve_options(self, k: Any, candidate_count: Any, label_weights: Any) -> _Options:
        """Validate the options, and replace each None by its default."""
        limits = self.retriever.limits
        candidate_count = limits.beam if candidate_count is None else candidate_count
        check_k(candidate_count, limits.beam, "candidate_count")
        k = min(limits.default_k, candidate_count) if k is None else k
        check_k(k, limits.beam)
        if k > candidate_count:
            raise InputError(f"k is {k}, which exceeds the candidate_count of {candidate_count}.")
        label_weights = {self.ranker.labels[0]: 1} if label_weights is None else label_weights
        _check_label_weights(label_weights, self.ranker.labels)
        return _Options(k, candidate_count, label_weights)


def _check_fields(request: Any) -> None:
    if not isinstance(request, Mapping):
        raise InputError(f"found {format_value(request)}, not a request such as {EXAMPLE_REQUEST}.")
    for field in request:
        if field == "candidates":
            raise InputError('the retriever chooses the "candidates". To restrict them, give "allow".')
        if field not in REQUEST_FIELDS:
            raise InputError(f"unknown field {format_value(field)}. {suggest_choices(field, REQUEST_FIELDS)}")


def _check_label_weights(label_weights: Any, labels: Sequence[str]) -> None:
    if not isinstance(label_weights, Mapping) or not label_weights:
        raise InputError(f"label_weights is {format_value(label_weights)}. Give a weight for at least one label.")
    for label, weight in label_weights.items():
        if label not in labels:
            raise InputError(
                f"label_weights has the unknown label {format_value(label)}. {suggest_choices(label, labels)}"
            )
        if isinstance(weight, bool) or not isinstance(weight, int | float | np.number) or not math.isfinite(weight):
            raise InputError(f"the weight of {format_value(label)} is {format_value(weight)}. Give a finite number.")


def _select_fields(request: Mapping[str, Any], fields: Sequence[str]) -> Json:
    return {field: request[field] for field in fields if request.get(field) is not None}


def _build_retrieval_request(request: Mapping[str, Any], candidate_count: int) -> Json:
    retrieval_request = _select_fields(request, ("history", *RETRIEVAL_FIELDS)) | {"k": candidate_count}
    if isinstance(history := request.get("history"), Mapping):
        retrieval_request["history"] = history.get("item", history)
    return retrieval_request


def _build_response(options: _Options, retrieved: Json, ranked: Json) -> Json:
    """Order the candidates that the ranker has not withdrawn. Ties keep the retriever's order."""
    items = ranked["items"]
    scores = ranked["scores"]
    values = sum(float(weight) * np.array(scores[label]) for label, weight in options.label_weights.items())
    withdrawn_items = set(ranked.pop("withdrawn", ()))
    order = [i for i in np.argsort(-values, kind="stable").tolist() if items[i] not in withdrawn_items][: options.k]
    response = ranked | {
        "items": [items[i] for i in order],
        "scores": {label: [probabilities[i] for i in order] for label, probabilities in scores.items()},
        "unknown": list(dict.fromkeys(retrieved["unknown"] + ranked["unknown"])),
    }
    if "defaulted" in retrieved:
        response["defaulted"] = retrieved["defaulted"] + ranked.get("defaulted", [])
    return response
