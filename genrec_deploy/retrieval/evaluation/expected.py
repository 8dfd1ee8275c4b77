"""Compares an imported retrieval model's response with that of the code that trained it (`--expected`)."""

from statistics import median
from typing import Any

from genrec_deploy.core.errors import InputError
from genrec_deploy.core.parity_result import ParityResult
from genrec_deploy.core.schema import Json
from genrec_deploy.data.ids import convert_ids_to_strings
from genrec_deploy.retrieval.inference.eager import EagerRetriever


def compare_with_expected(eager: EagerRetriever, request: Json, items: Any, scores: Any) -> ParityResult:
    """Compare eager's response to `request` with the unvalidated `items` and, unless it is None, `scores`.

    Raises:
        InputError: If `items` is not a nonempty list of IDs, or `scores` is not one number per item.
    """
    expected_items = _parse_items(items)
    if scores is not None:
        _check_scores(scores, len(expected_items))

    k = min(len(expected_items), eager.limits.beam)
    beam_items = eager.predict([request], eager.limits.beam)[0]["items"]
    seen_ids = set(convert_ids_to_strings(request["history"]))
    unseen_items = [item for item in beam_items if item not in seen_ids]
    # The external code may have removed the seen items after its search, so the better match counts.
    missed_counts = [len(set(expected_items[:k]) - set(items[:k])) for items in (beam_items, unseen_items)]
    result = ParityResult(expected_count=k, missed_rows=[0] * min(missed_counts))

    eager_scores = eager.rescore_items([request], [expected_items])[0]
    if not eager_scores.keys() >= set(expected_items):
        result.faults.append((0, "an item is not in the catalog"))
    elif scores:
        differences = [eager_scores[item] - score for item, score in zip(expected_items, scores, strict=True)]
        # The Sid-Mlp paper's students normalize the first level over its entire codebook, which lowers all the scores
        # of a request by the same amount.
        offset = max(0, median(differences)) if eager.module.renormalizes and len(differences) > 1 else 0
        result.errors += [(0, abs(difference - offset)) for difference in differences]
    return result


def _parse_items(items: Any) -> list[str]:
    try:
        item_ids = convert_ids_to_strings(items) if isinstance(items, list) else []
    except TypeError as error:
        raise InputError(f'"items": {error}.') from None
    if not item_ids:
        raise InputError('it needs "items": the item IDs that your code returns, best first.')
    return item_ids


def _check_scores(scores: Any, item_count: int) -> None:
    is_number_list = isinstance(scores, list) and all(type(score) in (int, float) for score in scores)
    if not is_number_list or len(scores) != item_count:
        raise InputError('"scores" needs a number for each item.')
