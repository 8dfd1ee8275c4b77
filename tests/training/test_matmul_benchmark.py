"""The throughput that a training stage records in the manifest."""

from tests.support import run_cli


def test_each_stage_records_its_throughput_and_the_matmul_peak(teacher, sid_mlp_pp_checkpoint):
    teacher_origin = run_cli("inspect", teacher, "--json").json()["origin"]
    student_origin = run_cli("inspect", sid_mlp_pp_checkpoint, "--json").json()["origin"]
    for stage in (teacher_origin["training"], student_origin["encoder_training"], student_origin["training"]):
        assert stage["gflops_per_second"] > 0
        assert stage["matrix_rate"] > 0
