"""Models that are loaded before a fork, as in a pre-fork web server."""

import os
import shutil
import subprocess
import sys

# Its arguments are the paths of the artifacts, and the first is an ONNX bundle that it may modify.
PROGRAM = """
import os, pathlib, signal, sys

os.environ.pop("ORT_DISABLE_TELEMETRY", None)  # inherited from the test process; the package must set it itself
import genrec_deploy

models = [genrec_deploy.load(path, threads=2) for path in sys.argv[1:]]
requests = [{"history": ["1", "2"] * 3}] * 64

def predict_items():
    return [model.predict(requests)[0]["items"] for model in models]

def run_in_child(get_exit_code):
    pid = os.fork()
    if pid == 0:
        signal.alarm(60)  # ends a deadlocked child
        sys.exit(get_exit_code())
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

expected_items = predict_items()
print("predicting child:", run_in_child(lambda: int(predict_items() != expected_items)))
print("idle child:", run_in_child(lambda: 0))

pathlib.Path(sys.argv[1], "search.onnx").unlink()
run_in_child(lambda: models[0].predict(requests))
"""


def test_forked_child_predicts_and_exits_with_models_loaded_by_its_parent(student, export_bundle, tmp_path):
    onnx_bundle = shutil.copytree(export_bundle(student, "onnx"), tmp_path / "onnx")
    aoti_bundle = export_bundle(student, "aoti")
    result = subprocess.run(
        [sys.executable, "-u", "-c", PROGRAM, onnx_bundle, aoti_bundle, student],
        env=os.environ | {"OMP_WAIT_POLICY": "passive"},  # spin-waiting is very slow if other tests occupy the cores
        capture_output=True,
        text=True,
    )
    assert result.stdout == "predicting child: 0\nidle child: 0\n", result.stderr
    assert "was replaced after it was loaded" in result.stderr
