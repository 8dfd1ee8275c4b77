"""The text that every report file contains: its marker, and the glossary at its end."""

REPORT_MARKER = "genrec-deploy report"  # identifies a file as a report, which `--report` may overwrite

TERMS = {
    "bundle": "An exported model: its compiled graphs and its tables.",
    "eager": "The bundle's checkpoint, run in eager PyTorch, with no compilation.",
    "gate": "A comparison with a threshold that decides PASS or FAIL. A check that did not run has no gate.",
    "parity": "Whether the bundle computes the same function as its checkpoint, up to rounding.",
    "score error": "The absolute difference from fp32 of an item's log-probability, or of a candidate's logit.",
    "overlap": "The fraction of eager's top items that the bundle also returns, with near-ties counted as returned.",
    "coverage": "How many of the model's tokens, embedding rows, heads and experts the parity check reached.",
    "probe": "An intermediate value that a reduced-precision bundle outputs, so that each sublayer is checked alone.",
    "RMS error": "The root mean square over tokens of a probe's error, relative to the norm of each token's state.",
    "selection error": "How far an expert or beam that the bundle rejected outscores one that it selected.",
    "quality": "Whether the bundle ranks held-out data as well as its checkpoint, and better than a trivial baseline.",
    "Recall@k": "The fraction of users whose held-out item is among the first k recommendations.",
    "NDCG@k": "The mean over users of 1 / log2(1 + rank) of the held-out item, or 0 if its rank exceeds k.",
    "AUC": "The probability that a random positive row scores higher than a random negative row.",
    "popularity": "The baseline that recommends the most frequent items of the training split to every user.",
    "co-visitation": "The baseline that recommends items that occur near a history's items in training. No gate.",
    "item rate": "The baseline that scores an item by its rate of the label before the split.",
    "empty history": "A request with no earlier event that the model can use, so its result is not personalized.",
    "95% interval": "The 95% confidence interval of a difference that was measured on the same cases or rounds.",
    "p50, p95, p99": "Percentiles of the time of one call, from request to response.",
    "speed-up": "Eager's mean time divided by the bundle's, as the median over the timing rounds.",
    "spread": "The range of the rounds' mean times, divided by their median.",
    "baseline": "An earlier bundle. A loss against it fails if it exceeds both the margin and the 95% interval.",
}
