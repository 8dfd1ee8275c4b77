"""The beam search over the catalog's trie. Teachers and students use it, in eager PyTorch and in exported graphs.

`genrec_deploy/retrieval/catalog/trie.py` describes the trie's tables, and
`genrec_deploy/retrieval/inference/filters.py` the filter tables.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from genrec_deploy.core.graph import get_lowering
from genrec_deploy.core.probes import record_selection, select_top_k
from genrec_deploy.ops import beams as fused_beams
from genrec_deploy.retrieval.catalog.trie import DENSE_TABLES, MASKED_SCORE, get_level_layouts


def gather_vector(vector: Tensor, indices: Tensor) -> Tensor:
    """Return `vector[indices]` for a one-dimensional `vector`.

    In ONNX Runtime, `take` is a single node, which suits few indices, and `gather` is faster per element.
    """
    if indices.ndim < 3:
        return vector.take(indices)
    return vector.gather(0, indices.flatten()).view(indices.shape)


def divide_indices(indices: Tensor, divisor: int) -> Tensor:
    """Return `indices // divisor` for non-negative indices, without the sign correction that `//` exports."""
    return indices.div(divisor, rounding_mode="trunc")


class Beams(NamedTuple):
    """The state of the search after some levels. Each tensor is (batch, beams), and `codes` has one per level."""

    scores: Tensor
    parents: Tensor  # the index of the beam of the previous level that each beam continues
    nodes: Tensor
    codes: Sequence[Tensor] | Tensor
    filter_rows: Tensor | None  # the beam's row in the next level's filter table, or None if there are no such tables


class Candidates:
    """The possible continuations of each beam at one level. Both biases are (batch, beams, candidates).

    Attributes:
        absent_bias: MASKED_SCORE for a candidate that continues no catalog ID, and 0 otherwise.
        withdrawn_bias: MASKED_SCORE or less for a candidate that leads to no live item, and 0 otherwise.
    """

    absent_bias: Tensor
    withdrawn_bias: Tensor

    def select_values(self, values: Tensor) -> Tensor:
        """Return the entries of `values` (batch, beams, codebook size) at the candidates' codes."""
        raise NotImplementedError

    def resolve_selection(self, selected: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the trie node and the code of each selected candidate. All tensors are (batch, new beams).

        Args:
            selected: Indices into the flattened (beams, candidates) axes.
            parents: The index of the beam that each selected candidate continues.
        """
        raise NotImplementedError

    def normalize_logits(self, logits: Tensor) -> Tensor:
        """Return the log-softmax of `logits` (batch, beams, candidates) over the continuations of catalog IDs."""
        return (logits.float() + self.absent_bias).log_softmax(-1)

    def advance_beams(
        self, beams: Beams, log_probabilities: Tensor, filter_table: Tensor | None, beam_width: int, padding_count: int
    ) -> Beams:
        """Return the best `beam_width` continuations of `beams`, of which the last `padding_count` are masked."""
        bias = self.withdrawn_bias
        filter_entries = None
        if filter_table is not None and beams.filter_rows is not None:
            filter_entries = F.embedding(beams.filter_rows, filter_table)
            bias = torch.minimum(bias, filter_entries)  # an entry is MASKED_SCORE, or a row index of at least 0
        # Items are masked after normalization, so that their probability does not move to their siblings.
        candidate_scores = log_probabilities + bias + beams.scores[..., None]
        scores, selected = select_top_k("beam", candidate_scores.flatten(1), beam_width - padding_count)
        if padding_count:
            scores = F.pad(scores, (0, padding_count), value=MASKED_SCORE)
            # ONNX Runtime's CUDA provider cannot pad int64, and would run that node on the CPU.
            selected = torch.cat([selected, selected.new_zeros(selected.shape[0], padding_count)], 1)

        parents = divide_indices(selected, candidate_scores.shape[2])
        nodes, codes = self.resolve_selection(selected, parents)
        prefix_codes = [previous_codes.gather(1, parents) for previous_codes in beams.codes]
        filter_rows = None if filter_entries is None else filter_entries.flatten(1).gather(1, selected).relu().long()
        return Beams(scores, parents, nodes, [*prefix_codes, codes], filter_rows)


class DenseCandidates(Candidates):
    """Every code of the codebook is a candidate. The tables are those of DENSE_TABLES, in that order."""

    def __init__(self, nodes: Tensor, absent_table: Tensor, closed_table: Tensor, child_table: Tensor) -> None:
        self.nodes = nodes
        self.child_table = child_table
        self.absent_bias = F.embedding(nodes, absent_table)
        self.withdrawn_bias = F.embedding(nodes, closed_table)

    def select_values(self, values: Tensor) -> Tensor:
        return values

    def resolve_selection(self, selected: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        codebook_size = self.child_table.shape[1]
        codes = selected - parents * codebook_size
        flat_child_table = self.child_table.flatten()
        parent_nodes = self.nodes.gather(1, parents)
        children = gather_vector(flat_child_table, parent_nodes * codebook_size + codes).long()
        return children, codes


class SparseCandidates(Candidates):
    """The children of each beam's node are the candidates. The tables are those of SPARSE_TABLES, in that order.

    Every beam has as many slots as the level's largest fan-out. Unused slots are masked, and repeat the node's last
    child so that every index is valid.

    Attributes:
        has_multiple_children: (batch, beams).
        children: The trie node of each candidate, (batch, beams, candidates).
        codes: The code of each candidate, (batch, beams, candidates).
    """

    def __init__(
        self, nodes: Tensor, first_table: Tensor, code_table: Tensor, closed_table: Tensor, slots: Tensor
    ) -> None:
        starts = gather_vector(first_table, nodes)
        stops = gather_vector(first_table, nodes + 1)
        self.has_multiple_children = stops - starts > 1

        unclamped_children = starts[..., None] + slots
        last_children = stops[..., None] - 1
        self.children = torch.minimum(unclamped_children, last_children).long()
        self.codes = gather_vector(code_table, self.children).long()
        self.absent_bias = (unclamped_children > last_children).float() * MASKED_SCORE
        self.withdrawn_bias = gather_vector(closed_table, self.children) + self.absent_bias

    def select_values(self, values: Tensor) -> Tensor:
        return values.gather(2, self.codes)

    def resolve_selection(self, selected: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        children = self.children.flatten(1).gather(1, selected)
        codes = self.codes.flatten(1).gather(1, selected)
        return children, codes


class FusedCandidates(Candidates):
    """Leaves the gather and the normalization to `ops.beams.OPERATOR`, which also selects and follows the beams."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.tables = list(tables)
        self.should_normalize = False

    def select_values(self, values: Tensor) -> Tensor:
        return values

    def normalize_logits(self, logits: Tensor) -> Tensor:
        self.should_normalize = True
        return logits

    def advance_beams(
        self, beams: Beams, log_probabilities: Tensor, filter_table: Tensor | None, beam_width: int, padding_count: int
    ) -> Beams:
        prefix_codes = beams.codes
        if not isinstance(prefix_codes, Tensor):  # the previous level was not fused, or there was none
            prefix_codes = torch.stack(list(prefix_codes)) if prefix_codes else beams.nodes[None][:0]
        scores, indices = get_lowering(fused_beams.OPERATOR)(
            log_probabilities.float(),
            beams.scores,
            beams.nodes,
            prefix_codes,
            self.tables,
            beams.filter_rows,
            filter_table,
            beam_width,
            self.should_normalize,
            MASKED_SCORE,
        )
        record_selection("beam", indices[0])
        codes = indices[fused_beams.INDEX_ROW_COUNT :]
        return Beams(scores, parents=indices[1], nodes=indices[2], codes=codes, filter_rows=indices[3])


class BeamAncestry:
    """Builds the attention masks with which a teacher decodes all beams of a request as one sequence.

    Each beam attends only to itself and its ancestors. The beams therefore use one copy of the history's keys and
    values, and the cache is never reordered.
    """

    def __init__(self) -> None:
        self.beam_indices: list[Tensor] = []  # for each level so far: 0, 1, ... up to its beam count
        self.ancestors: list[Tensor] = []  # for each level so far: each current beam's ancestor, (batch, beams)

    def extend_masks(self, parents: Tensor) -> list[Tensor]:
        """Advance by one level, whose beams continue the beams `parents` (batch, beams) of the previous level.

        Returns:
            For each level up to this one, a mask (batch, beams, that level's beams) that is True at the ancestor.
        """
        current_indices = torch.arange(parents.shape[1], device=parents.device)
        self.beam_indices.append(current_indices)
        self.ancestors = [ancestors.gather(1, parents) for ancestors in self.ancestors]
        self.ancestors.append(current_indices.expand_as(parents))
        return [
            ancestors[..., None] == indices
            for ancestors, indices in zip(self.ancestors, self.beam_indices, strict=True)
        ]


# Scores one level. The arguments are the beams' codes at each preceding level, (batch, beams) each; the index of
# each beam's parent, (batch, beams); and the candidates. It returns log-probabilities, (batch, beams, candidates).
DecodeStep = Callable[[list[Tensor], Tensor, Candidates], Tensor]


def run_beam_search(
    decode_step: DecodeStep,
    codebooks: Sequence[int],
    tables: Sequence[Tensor],
    batch_size: int,
    beam_width: int,
    filter_tables: Sequence[Tensor] = (),
) -> tuple[Tensor, ...]:
    """Search the trie for each request's most probable semantic IDs.

    Args:
        decode_step: The model's scoring function, which is called once for each level.
        codebooks: The codebook size of each level.
        tables: The trie's tables, in the order of `list_table_names`.
        batch_size: The number of requests.
        beam_width: The number of beams that remain after each level.
        filter_tables: One for each level, or none if every live item is eligible.

    Returns:
        The trie's leaves, their scores, and then the beams' scores after each level but the last. Each tensor is
        (batch, beam_width), best first. A beam that leads to no eligible item scores about MASKED_SCORE or less.
    """
    root = torch.zeros(batch_size, 1, dtype=torch.long, device=tables[0].device)
    filter_rows = torch.arange(batch_size, device=root.device)[:, None] if filter_tables else None
    beams = Beams(scores=root.float(), parents=root, nodes=root, codes=[], filter_rows=filter_rows)
    level_scores = []
    for level, layout in enumerate(get_level_layouts(codebooks)):
        level_tables = tables[: len(layout)]
        tables = tables[len(layout) :]
        # The first codebook may have fewer codes than there are beams. Masked beams make up the difference.
        padding_count = max(0, beam_width - codebooks[0]) if level == 0 else 0
        candidates: Candidates
        max_candidate_count = beams.nodes.shape[1] * codebooks[level]
        if filter_tables and not padding_count and _can_fuse_level(max_candidate_count, beam_width):
            candidates = FusedCandidates(level_tables)
        elif layout is DENSE_TABLES:
            candidates = DenseCandidates(beams.nodes, *level_tables)
        else:
            candidates = SparseCandidates(beams.nodes, *level_tables)

        log_probabilities = decode_step(list(beams.codes), beams.parents, candidates)
        filter_table = filter_tables[level] if filter_tables else None
        beams = candidates.advance_beams(beams, log_probabilities, filter_table, beam_width, padding_count)
        level_scores.append(beams.scores)
    return beams.nodes, beams.scores, *level_scores[:-1]


def _can_fuse_level(max_candidate_count: int, beam_width: int) -> bool:
    fits_kernel = max_candidate_count <= fused_beams.MAX_CANDIDATES and beam_width <= fused_beams.MAX_BEAM_WIDTH
    return fits_kernel and get_lowering(fused_beams.OPERATOR) is not fused_beams.OPERATOR
