"""The manifest: detection of damaged files, the format version, and a bundle's relative link to its checkpoint."""

import shutil

import pytest

import genrec_deploy
from genrec_deploy.artifacts.manifest import list_files, open_artifact
from genrec_deploy.core.errors import InputError
from tests.support import QUICK_VERIFY_OPTIONS, copy_and_modify_artifact, run_cli, run_cli_expecting_error


def replace_byte(content, offset, value):
    return content[:offset] + bytes([value]) + content[offset + 1 :]


@pytest.mark.parametrize("kind", ["checkpoint", "onnx", "aoti"])
def test_flipped_byte_in_any_file_is_rejected(student, export_bundle, tmp_path, kind):
    artifact = student if kind == "checkpoint" else export_bundle(student, kind)
    copy = shutil.copytree(artifact, tmp_path / "copy")
    for name in ["manifest.json", *list_files(copy)]:
        content = (copy / name).read_bytes()
        for offset in (0, len(content) // 2, len(content) - 1):
            (copy / name).write_bytes(replace_byte(content, offset, content[offset] ^ 1))
            with pytest.raises(InputError, match=f"{name} is damaged"):
                genrec_deploy.load(copy)
        (copy / name).write_bytes(content)
    assert genrec_deploy.load(copy).predict([{"history": []}])[0]["items"]


def test_manifest_hash_covers_every_byte(student, tmp_path):
    copy = shutil.copytree(student, tmp_path / "copy")
    content = (copy / "manifest.json").read_bytes()
    for offset, byte in enumerate(content):
        new_byte = ord("\t") if byte in b" \n" else byte ^ 1  # a tab keeps the JSON valid and its value unchanged
        (copy / "manifest.json").write_bytes(replace_byte(content, offset, new_byte))
        with pytest.raises(InputError, match=r"manifest\.json is damaged"):
            open_artifact(copy)


def test_truncated_file_is_rejected(student, tmp_path):
    copy = shutil.copytree(student, tmp_path / "copy")
    weights_path = copy / "weights.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:1000])
    message = run_cli_expecting_error("export", copy, "--target", "onnx", "-o", tmp_path / "bundle")
    assert "weights.safetensors is damaged" in message


def test_missing_file_is_rejected(student, tmp_path):
    copy = shutil.copytree(student, tmp_path / "copy")
    (copy / "weights.safetensors").unlink()
    assert "weights.safetensors is missing" in run_cli_expecting_error("inspect", copy)


def test_newer_format_version_requires_an_upgrade(student, tmp_path):
    def set_format_version(_directory, manifest):
        return manifest.model_copy(update={"format": 99})

    copy = copy_and_modify_artifact(student, tmp_path / "copy", set_format_version)
    assert "Upgrade genrec-deploy" in run_cli_expecting_error("inspect", copy)


def test_artifacts_are_relocatable(student, bundle, tmp_path, tmp_path_factory):
    original_root = tmp_path_factory.getbasetemp()
    new_root = tmp_path / "moved"
    moved_checkpoint = shutil.copytree(student, new_root / student.relative_to(original_root))
    moved_bundle = shutil.copytree(bundle, new_root / bundle.relative_to(original_root))
    run_cli("verify", moved_bundle, *QUICK_VERIFY_OPTIONS)

    # The original checkpoint still exists, so this error also shows that `verify` used the moved one.
    shutil.rmtree(moved_checkpoint)
    assert f"no longer at {moved_checkpoint}. Pass it as --checkpoint" in run_cli_expecting_error(
        "verify", moved_bundle
    )

    standalone_bundle = moved_bundle.rename(tmp_path / "standalone")
    assert genrec_deploy.load(standalone_bundle).predict([{"history": ["1"]}])[0]["items"]


def test_bundle_contains_no_absolute_paths(bundle, tmp_path_factory):
    for name in ["manifest.json", *list_files(bundle)]:
        content = (bundle / name).read_bytes()
        assert bytes(tmp_path_factory.getbasetemp()) not in content, name
        assert b"site-packages" not in content, name
