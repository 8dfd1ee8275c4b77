"""The errors of reading a TOML configuration file."""

import pytest

from genrec_deploy.artifacts.config_files import read_toml
from genrec_deploy.core.errors import InputError
from genrec_deploy.ranking.presets import RankerPreset


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("utf-8", "family: Input should be 'ranking', not 'Ranking'"), ("utf-16", "is not UTF-8 text")],
)
def test_error_names_the_value_or_the_encoding(tmp_path, encoding, message):
    path = tmp_path / "preset.toml"
    path.write_text('family = "Ranking"', encoding=encoding)
    with pytest.raises(InputError, match=message):
        read_toml(RankerPreset, path)
