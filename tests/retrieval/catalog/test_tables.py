"""The statistics of a catalog."""

from genrec_deploy.retrieval.catalog.reader import read_catalog


def test_statistics_count_collisions_and_fan_out(tmp_path):
    path = tmp_path / "catalog.json"
    path.write_text('{"a": [0, 0], "b": [0, 1], "c": [0, 2], "d": [5, 1], "e": [5, 1]}')
    statistics = read_catalog(path).compute_statistics()
    assert statistics["items"] == 5
    assert statistics["semantic_ids"] == 4
    assert statistics["colliding_items"] == 2
    assert statistics["digits"] == [
        {
            "digit": 1,
            "codes_used": 2,
            "share_on_one_code": 0.6,
            "mean_continuations": 2,
            "most_continuations": 2,
            "share_with_one": 0,
        },
        {
            "digit": 2,
            "codes_used": 3,
            "share_on_one_code": 0.6,
            "mean_continuations": 2,
            "most_continuations": 3,
            "share_with_one": 0.5,
        },
    ]
