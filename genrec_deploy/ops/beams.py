"""One level of a beam search over a trie as a single operator, which a target may lower to fused kernels.

The operator has no implementation here: `retrieval.modeling.search` computes the same with standard operators, and
emits this one only for a target that lowers it. The arguments are:

    logits          (batch, beams, codebook size), in fp32
    scores          (batch, beams): the score of each beam
    nodes           (batch, beams): the trie node of each beam
    prefix_codes    (preceding levels, batch, beams): the beams' codes
    tables          the level's three dense tables or four sparse tables, as `retrieval.catalog.trie` describes them
    filter_rows     (batch, beams): each beam's row in `filter_table`
    filter_table    (rows, candidates): a negative entry masks a candidate, and any other is its row in the next table
    beam_width      the number of beams to keep
    normalize       whether to apply a log-softmax over each beam's children; otherwise the logits are log-probabilities
    masked_score    what is added to the score of a candidate that must not be selected

The outputs are the new beams' scores `(batch, beam_width)`, best first, and one int64 tensor
`(INDEX_ROW_COUNT + levels so far, batch, beam_width)`. Its rows are each beam's index among the flattened
`(beams, candidates)`, its parent beam, its trie node and its filter row, and then its codes.
"""

from typing import Any

import torch
from torch import Tensor

INDEX_ROW_COUNT = 4
MAX_BEAM_WIDTH = 256
MAX_CANDIDATES = 16_384  # of one request at one level: beams times codebook size

torch.library.define(
    "genrec_deploy::advance_beams",
    "(Tensor logits, Tensor scores, Tensor nodes, Tensor prefix_codes, Tensor[] tables, Tensor filter_rows, "
    "Tensor filter_table, int beam_width, bool normalize, float masked_score) -> (Tensor, Tensor)",
)
OPERATOR = torch.ops.genrec_deploy.advance_beams.default


@torch.library.register_fake(OPERATOR)
def allocate_outputs(
    logits: Tensor,
    scores: Tensor,
    nodes: Tensor,
    prefix_codes: Tensor,
    tables: Any,
    filter_rows: Tensor,
    filter_table: Tensor,
    beam_width: int,
    *_: Any,
) -> tuple[Tensor, Tensor]:
    """Return the operator's two outputs, uninitialized."""
    batch_size = logits.shape[0]
    row_count = INDEX_ROW_COUNT + prefix_codes.shape[0] + 1
    return scores.new_empty(batch_size, beam_width), nodes.new_empty(row_count, batch_size, beam_width)
