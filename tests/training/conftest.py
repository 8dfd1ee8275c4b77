"""Fixtures for short training runs, and for interrupting them."""

import itertools

import pytest

from genrec_deploy.ranking.data.synthetic_data import write_synthetic_impressions
from genrec_deploy.retrieval.data.synthetic_data import write_synthetic_log
from genrec_deploy.training.optimizer import Optimizer
from tests.support import run_cli

INTERRUPTION_MESSAGE = "simulated interruption"


@pytest.fixture(scope="session")
def short_log_path(tmp_path_factory):
    """A log with few users. Its item count and seed give it the catalog of `data_directory`."""
    log_path, _ = write_synthetic_log(tmp_path_factory.mktemp("short-log"), user_count=150, item_count=700, seed=0)
    return log_path


@pytest.fixture(scope="session")
def short_impressions(tmp_path_factory):
    """The TOML file of an impression log with few users."""
    return write_synthetic_impressions(tmp_path_factory.mktemp("short-impressions"), users=60, items=30, seed=0)


@pytest.fixture(scope="session")
def teacher_command(data_directory, short_log_path, tmp_path_factory):
    """The arguments, without -o, that train a teacher. Its dropout makes the weights depend on the random state."""
    preset_path = tmp_path_factory.mktemp("dropout-preset") / "teacher.toml"
    preset_path.write_text((data_directory / "teacher.toml").read_text().replace("dropout = 0", "dropout = 0.1"))
    return "train", preset_path, "--data", short_log_path, "--catalog", data_directory / "catalog.json", "--epochs", 3


@pytest.fixture(scope="session")
def sid_mlp_pp_command(data_directory, short_log_path, teacher):
    """The arguments, without -o, that distill a Sid-Mlp++ student, which has two stages and dropout."""
    preset_path = data_directory / "sid-mlp-pp.toml"
    return "distill", teacher, "--data", short_log_path, "--preset", preset_path, "--epochs", 2, "--floor", 0


@pytest.fixture(scope="session")
def ranker_command(data_directory, short_impressions):
    """The arguments, without -o, that train a ranker. Its pretraining stage samples random negatives."""
    return "train", data_directory / "ranker.toml", "--data", short_impressions, "--epochs", 2


@pytest.fixture
def command(request):
    """The command for an indirect parameter. The parameter is a model fixture's name, which selects the xdist group."""
    command_fixtures = {
        "teacher": "teacher_command",
        "sid_mlp_pp_checkpoint": "sid_mlp_pp_command",
        "ranker": "ranker_command",
    }
    return request.getfixturevalue(command_fixtures[request.param])


@pytest.fixture
def run_with_interruption(monkeypatch):
    """A function that interrupts a command after `max_steps` optimizer steps, and returns whether it did."""
    original_step = Optimizer.step

    def run_command(*arguments, max_steps):
        step_indices = itertools.count()

        def step_or_raise(*step_arguments):
            if next(step_indices) >= max_steps:
                raise OSError(INTERRUPTION_MESSAGE)
            return original_step(*step_arguments)

        with monkeypatch.context() as patch:
            patch.setattr(Optimizer, "step", step_or_raise)
            result = run_cli(*arguments, "--save-seconds", 0, code=None)
        return INTERRUPTION_MESSAGE in result.stderr

    return run_command
