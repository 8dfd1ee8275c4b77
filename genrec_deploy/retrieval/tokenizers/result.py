"""The result of `tokenize`. This module does not import torch."""

from typing import Literal

from genrec_deploy.core.schema import Json, StrictModel

Method = Literal["rq-kmeans", "rq-vae"]


class CosineSimilarity(StrictModel):
    """The mean cosine similarity between the embeddings of pairs of new items."""

    same_first_code: float  # over the pairs that have the same first code
    other: float  # over all other pairs


class TokenizeResult(StrictModel):
    """A summary of one `tokenize` run. `model_dump()` is the command's `--json` output.

    Attributes:
        path: The catalog file that was written.
        tokenizer: The tokenizer file beside it.
        method: The quantization method.
        widths: The embedding width, then the output width of each encoder layer.
        digits: The number of quantizer levels. A semantic ID has one more code, which resolves collisions.
        codes: The codebook size of each quantizer level.
        text_model: The model that embeds the item text, or None if the input holds embeddings.
        fields: The text fields that the tokenizer was fitted on.
        new_items: The number of items that this run gave a semantic ID.
        withdrawn_items: The number of items of the previous catalog that this run removed.
        colliding_items: The number of live items that have the same quantizer codes as another live item.
        most_on_one_id: The size of the largest group of live items with the same quantizer codes.
        cosine: None if no item is new, or if either no pair or every pair of new items has the same first code.
        catalogue: The result of `Catalog.compute_statistics` for the catalog that was written.
    """

    path: str
    tokenizer: str
    method: Method
    widths: list[int]
    digits: int
    codes: int
    text_model: str | None
    fields: tuple[str, ...]
    new_items: int
    withdrawn_items: int
    colliding_items: int
    most_on_one_id: int
    cosine: CosineSimilarity | None
    catalogue: Json
