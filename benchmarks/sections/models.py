"""The checkpoints, presets and logs that several sections use.

A function that creates a checkpoint or a preset returns its path relative to the workspace directory. Checkpoints are
cached there.
"""

import re
from pathlib import Path

from benchmarks.retrieval import write_random_checkpoints
from benchmarks.workspace import REPOSITORY_ROOT, Workspace
from genrec_deploy.data.io.tables import open_database
from genrec_deploy.ranking.presets import read_ranker_preset

INSTRUMENTS_LOG = "instruments/Instruments.inter.json"
INSTRUMENTS_CATALOG = "instruments/Instruments.index.json"
KUAIRAND_SPEC = "kuairand/impressions.toml"

# (preset, precision)
SID_MLP_VARIANTS = (("sid-mlp", "fp32"), ("sid-mlp", "int8"))
SID_MLP_PP_VARIANTS = (("sid-mlp-pp", "fp32"), ("sid-mlp-pp-small", "fp32"))
STUDENT_VARIANTS = SID_MLP_VARIANTS + SID_MLP_PP_VARIANTS
# The quality gate of `distill` changes no weight, and the sections measure quality on more users.
NO_QUALITY_GATE_OPTIONS = ("--floor", 0, "--sample", 200)
INSTRUMENTS_EPOCH_COUNT = 8  # of distillation; the preset's 24 take three times as long

TEST_ROW_COUNT = 10
IMPRESSION_SPEC = """\
train = "train.csv"
test = "test.csv"
user = "user"
item = "item"
time = "time"
labels = ["click"]
"""


def train_instruments_teacher(workspace: Workspace) -> str:
    """Return the absolute path of `--teacher` if it was passed, and otherwise train tiger-base on Instruments."""
    if workspace.teacher_path:
        return str(workspace.teacher_path)
    log_path = workspace.get_data_path(INSTRUMENTS_LOG)
    catalog_path = workspace.get_data_path(INSTRUMENTS_CATALOG)
    workspace.build_artifact("teacher", "train", "tiger-base", "--data", log_path, "--catalog", catalog_path)
    return "teacher"


def distill_instruments_student(workspace: Workspace, preset: str) -> str:
    """Distill the Instruments teacher into a student of the built-in `preset`."""
    teacher = train_instruments_teacher(workspace)
    options = ("--data", workspace.get_data_path(INSTRUMENTS_LOG), "--preset", preset, *NO_QUALITY_GATE_OPTIONS)
    workspace.build_artifact(preset, "distill", teacher, "--epochs", INSTRUMENTS_EPOCH_COUNT, *options)
    return preset


def write_kuairand_spec(workspace: Workspace) -> Path:
    """Link KuaiRand's tables into the workspace, and return a description of them that reads `tag` as a list."""
    source_path = workspace.get_data_path(KUAIRAND_SPEC)
    spec_path = workspace.directory / KUAIRAND_SPEC
    if not spec_path.exists():
        spec_path.parent.mkdir(exist_ok=True)
        for table_path in source_path.parent.iterdir():
            if table_path != source_path:
                (spec_path.parent / table_path.name).symlink_to(table_path)
        spec_path.write_text('multi_valued = { tag = "," }\n' + source_path.read_text())
    return spec_path


def train_kuairand_ranker(
    workspace: Workspace, name: str = "sort-small", seed: int = 0, *, use_pretraining: bool = True, **overrides: str
) -> str:
    """Train a variant of sort-small on KuaiRand. The other arguments are those of `write_ranker_preset`."""
    preset = write_ranker_preset(workspace, "sort-small", name, use_pretraining=use_pretraining, **overrides)
    workspace.build_artifact(name, "train", preset, "--data", write_kuairand_spec(workspace), "--seed", seed)
    return name


def write_ranker_preset(
    workspace: Workspace, base_preset: str, name: str, *, use_pretraining: bool, **overrides: str
) -> str:
    """Write a copy of the built-in `base_preset` as `name`.toml.

    Args:
        use_pretraining: If False, the pre-training tables are removed.
        overrides: TOML values by key. Each replaces that key's value in every table that has it.
    """
    text = (REPOSITORY_ROOT / f"genrec_deploy/ranking/presets/{base_preset}.toml").read_text()
    if not use_pretraining:
        text = text[: text.index("\n[pretraining]")] + text[text.index("\n[training]") :]
    for key, value in overrides.items():
        text = re.sub(rf"(?m)^{key} = .*", f"{key} = {value}", text)
    file_name = f"{name}.toml"
    (workspace.directory / file_name).write_text(text)
    return file_name


def init_random_ranker(workspace: Workspace, preset: str = "sort-base", max_history: int | None = None) -> str:
    """Create a ranker with random weights. If `max_history` is None, it has the preset's history length."""
    max_history = max_history or read_ranker_preset(preset).model.history
    name = f"{preset}-{max_history}"
    workspace.build_artifact(name, "init", preset, "--max-history", max_history)
    return name


def init_random_student(workspace: Workspace, max_history: int | None = None) -> str:
    """Create a student with random weights. Its sibling directories are "teacher" and "item-student"."""
    directory_name = f"random-{max_history}" if max_history else "random"
    if not (workspace.directory / directory_name / "student").exists():
        write_random_checkpoints(workspace.directory / directory_name, max_history=max_history)
    return f"{directory_name}/student"


def write_impression_log(output_directory: Path, select_list: str, row_count: int) -> Path:
    """Write train.csv with `row_count` rows and a minimal test.csv, and return the TOML file that describes them.

    `select_list` is SQL that computes the columns user, item, time and click from the row number `i`.
    """
    output_directory.mkdir(parents=True, exist_ok=True)
    with open_database() as database:
        for file_name, file_row_count in (("train.csv", row_count), ("test.csv", TEST_ROW_COUNT)):
            rows = database.sql(f"SELECT {select_list} FROM range({file_row_count}) t(i)")
            rows.write_csv(str(output_directory / file_name))
    spec_path = output_directory / "log.toml"
    spec_path.write_text(IMPRESSION_SPEC)
    return spec_path


def write_long_history_log(output_directory: Path, user_count: int, request_count: int, candidate_count: int) -> Path:
    """Write an impression log in which each user makes `request_count` requests, one a minute. Return its TOML file."""
    rows_per_minute = user_count * candidate_count
    select_list = (
        f"i % {user_count} AS user, hash(i) % 5000 AS item, "
        f"1700000000 + i // {rows_per_minute} * 60 AS time, hash(i + 1) % 2 AS click"
    )
    return write_impression_log(output_directory, select_list, request_count * rows_per_minute)
