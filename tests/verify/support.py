"""Helpers for the tests of `verify`."""

from tests.support import QUICK_VERIFY_OPTIONS, run_cli


def verify_bundle(bundle, *options, code=0):
    """Run `verify` on one bundle, assert that it exits with `code`, and return the bundle's entry in the report."""
    report = run_cli("verify", bundle, *options, *QUICK_VERIFY_OPTIONS, "--json", code=code).json()
    assert report["passed"] == (code == 0)
    (result,) = report["bundles"]
    return result
