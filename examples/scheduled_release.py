"""A scheduler task: export a checkpoint, and verify the new bundle against the last released one.

    python examples/scheduled_release.py student clicks.csv bundles/tuesday --baseline bundles/monday

It exits with status 0 if the new bundle may be released, and with 4 if a gate failed.
"""

import argparse
import sys
from pathlib import Path

from genrec_deploy import GateError, api


def export_and_verify(checkpoint: Path, data: Path, output: Path, baseline: Path | None) -> None:
    """Write a bundle to `output`. Raise GateError if it differs from `checkpoint`, or is worse than `baseline`."""
    api.export_bundle(checkpoint, target="onnx", output=output)
    api.verify_bundles([output], data=data, baseline=baseline)


def main() -> int:
    """Run the task, and return its exit status."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="the checkpoint to export")
    parser.add_argument("data", type=Path, help="the log on which quality is measured")
    parser.add_argument("output", type=Path, help="the bundle to write; it must not exist yet")
    parser.add_argument("--baseline", type=Path, help="the last released bundle; omit it for the first release")
    args = parser.parse_args()
    try:
        export_and_verify(args.checkpoint, args.data, args.output, args.baseline)
    except GateError as error:
        # `verify_bundles` attaches its report. A failed smoke test in `export_bundle` has only a message.
        failures = error.report.failures if error.report else [str(error)]
        for failure in failures:
            print(f"do not release: {failure}", file=sys.stderr)
        return error.exit_code
    print(f"ready to release: {args.output}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
