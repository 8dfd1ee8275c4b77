"""A catalog's statistics as text, for `inspect` and `tokenize`."""

from genrec_deploy.core.schema import Json
from genrec_deploy.core.text_blocks import Block, TextTable


def tabulate_catalog_statistics(statistics: Json) -> list[Block]:
    """Return summary lines and a table with one row per level, for a result of `Catalog.compute_statistics`."""
    blocks: list[Block] = [
        f"catalog: {statistics['items']:,} items with {statistics['semantic_ids']:,} distinct semantic IDs; "
        f"{statistics['colliding_items']:,} items share an ID (largest group: {statistics['most_on_one_id']:,})"
    ]
    if statistics["withdrawn"]:
        blocks.append(f"{statistics['withdrawn']:,} of them are withdrawn.")
    header = ["level", "codes used", "most frequent code", "mean fan-out", "max fan-out", "prefixes with one child"]
    rows = [
        [
            level["digit"],
            level["codes_used"],
            f"{level['share_on_one_code']:.0%}",
            f"{level['mean_continuations']:.2f}",
            level["most_continuations"],
            f"{level['share_with_one']:.0%}",
        ]
        for level in statistics["digits"]
    ]
    return [*blocks, TextTable(header, rows)]
