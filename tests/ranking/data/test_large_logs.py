"""A log that is read a chunk at a time, into memory-mapped files."""

import numpy as np
import pytest

from genrec_deploy.data import chunks
from genrec_deploy.data.ragged import WindowedBatches
from genrec_deploy.data.source import DataSource
from genrec_deploy.ranking.training.ranker import RankerTrainingJob
from genrec_deploy.training.config import RunOptions


def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_LENGTH", 777)
    monkeypatch.setattr(chunks, "MAX_BUFFERED_BYTES", 1000)


def prepare_training_data(spec_path):
    job = RankerTrainingJob("sort-small", DataSource(spec_path), None)
    job.prepare_inputs(RunOptions(), None)
    return job.data


def list_arrays(data):
    samples = data.training_samples
    return [
        *samples.encoded_log.cache_key_parts,
        samples.request_indices,
        samples.running_rates,
        samples.history_lengths,
        data.validation_samples.get_candidate_rows(),
        *(array for split in data.clicks for array in vars(split).values()),
        data.id_dropout.item_probabilities,
        data.id_dropout.feature_probabilities,
    ]


@pytest.mark.parametrize("spec_fixture", ["impressions", "pooled_impressions"])
def test_chunk_size_changes_no_training_input(request, spec_fixture, monkeypatch):
    spec_path = request.getfixturevalue(spec_fixture)
    expected = prepare_training_data(spec_path)
    use_small_chunks(monkeypatch)
    actual = prepare_training_data(spec_path)

    assert isinstance(actual.training_samples.encoded_log.labels.base, np.memmap)
    assert actual.tables.schema.features == expected.tables.schema.features
    for actual_array, expected_array in zip(list_arrays(actual), list_arrays(expected), strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


def test_windowed_batches_hold_each_sample_once_in_any_reading_order(monkeypatch):
    use_small_chunks(monkeypatch)
    lengths = np.random.default_rng(0).integers(50, size=2000)
    batches = list(WindowedBatches(lengths, 64, np.random.default_rng(1)))
    assert sorted(np.concatenate(batches)) == list(range(2000))
    assert max(map(len, batches)) <= 64
    assert max(np.ptp(lengths[batch]) for batch in batches) < 10

    resumed_batches = WindowedBatches(lengths, 64, np.random.default_rng(1))
    for index in (20, 3, -1):
        np.testing.assert_array_equal(resumed_batches[index], batches[index])
