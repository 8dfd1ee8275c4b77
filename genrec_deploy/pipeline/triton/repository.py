"""Packages bundles as a Triton Inference Server model repository, for its Python backend.

A repository has this layout:

    client.py, requirements.txt
    MODEL/config.pbtxt
    MODEL/warmup/request
    MODEL/VERSION/{model.py, bundle/, genrec_deploy/}
"""

import json
import re
import shutil
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from genrec_deploy.artifacts.atomic import commit_directory, create_external_staging_directory, replace_file
from genrec_deploy.artifacts.manifest import (
    Bundle,
    BundleManifest,
    check_outside_artifacts,
    copy_artifact,
    open_bundle,
    read_manifest,
)
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.logging import log_info
from genrec_deploy.runtime.loader import read_golden_outputs
from genrec_deploy.runtime.registry import get_family
from genrec_deploy.targets import get_target

CONFIG_FILENAME = "config.pbtxt"
GENERATED_FILE_MARKER = "Written by `genrec-deploy package`"  # each template contains it
MAX_MODEL_NAME_LENGTH = 128
EXCLUDED_TOP_LEVEL_MODULES = {"api", "cli", "pipeline", "server", "verify"}  # model.py imports none of them

# It contains no user-provided text: Triton takes the model's name from its directory.
CONFIG_TEMPLATE = """# {marker}.
backend: "python"
max_batch_size: {max_batch}
input {{ name: "request" data_type: TYPE_STRING dims: [1] }}
output {{ name: "response" data_type: TYPE_STRING dims: [1] }}
dynamic_batching {{ max_queue_delay_microseconds: {queue_delay} }}
instance_group {{ count: {instance_count} kind: {instance_kind} }}
version_policy {{ latest {{ num_versions: 2 }} }}
model_warmup {{
  name: "generated"
  batch_size: 1
  inputs {{ key: "request" value {{ data_type: TYPE_STRING dims: [1] input_data_file: "request" }} }}
}}
"""


@dataclass(frozen=True)
class ServerOptions:
    """The configurable settings of a model's config.pbtxt.

    Attributes:
        instances: The number of processes that serve the model.
        threads: The thread count of each instance. None selects the inference library's default.
        queue_delay: The microseconds that a request may wait for a batch. With 0, batches still form from the
            requests that arrive while the previous batch runs.
    """

    instances: int = 1
    threads: int | None = None
    queue_delay: int = 0

    def format_config(self, bundle: Bundle) -> str:
        """Return the text of config.pbtxt for `bundle`."""
        config = CONFIG_TEMPLATE.format(
            marker=GENERATED_FILE_MARKER,
            max_batch=int(bundle.manifest.limits["max_batch"]),
            queue_delay=self.queue_delay,
            instance_count=self.instances,
            instance_kind="KIND_CPU" if bundle.manifest.device == "cpu" else "KIND_GPU gpus: [0]",
        )
        if self.threads:
            config += f'parameters {{ key: "threads" value {{ string_value: "{self.threads}" }} }}\n'
        return config


@dataclass(frozen=True)
class PackagedModel:
    """The model version that serves one bundle. The field names are keys of `package --json`.

    Attributes:
        name: The model's name in the repository.
        version: The model's latest version number.
        new: False if that version already held this bundle, so that no version was added.
        bundle: The bundle's path, as the caller passed it.
        sha256: The bundle's hash, from its manifest.
    """

    name: str
    version: int
    new: bool
    bundle: str
    sha256: str


def package_bundles(
    paths: Sequence[Path],
    repository: Path,
    server: ServerOptions,
    names: Sequence[str] = (),
    force: bool = False,
    version: int = 1,
) -> list[PackagedModel]:
    """Add each bundle to `repository` as a new model, or as the next version of the model with its name.

    Args:
        paths: The bundle directories.
        repository: The repository directory, which is created if it does not exist.
        server: The settings for each config.pbtxt that is written.
        names: One model name for each bundle. The default is the name of each bundle's directory.
        force: Whether to overwrite the config.pbtxt of an existing model.
        version: The first version number of a new model.

    Returns:
        One entry for each bundle, in the order of `paths`.

    Raises:
        InputError: If a bundle is invalid, or conflicts with another bundle or with the repository's contents.
            Conflicts are detected before anything is written.
    """
    bundles = [open_bundle(path) for path in paths]
    if names and len(names) != len(paths):
        raise InputError(f"--name is given {len(names)} times for {len(paths)} bundles. Give one for each, or none.")
    requested_names = names or [path.absolute().name for path in paths]
    model_names = [_sanitize_model_name(name) for name in requested_names]
    name_counts = Counter(name.lower() for name in model_names)

    bundles_by_model: dict[Path, Bundle] = {}
    for name, bundle in zip(model_names, bundles, strict=True):
        if name_counts[name.lower()] > 1:
            raise InputError(f"two of the bundles would be the model {name}. Pass a --name for each.")
        _check_can_add_bundle(bundle, repository / name, server, force)
        bundles_by_model[repository / name] = bundle
    requirements = _resolve_requirements(repository, bundles_by_model)

    packaged_models = [
        _add_bundle(bundle, model_directory, server, force, version)
        for model_directory, bundle in bundles_by_model.items()
    ]
    _write_generated_file(repository / "client.py", _read_template("client.py"))
    target_requirements = "".join(f"{line}\n" for line in requirements)
    _write_generated_file(repository / "requirements.txt", _read_template("requirements.txt") + target_requirements)
    return packaged_models


def _sanitize_model_name(name: str) -> str:
    """Return a form of `name` that is safe in a URL, a path and a log."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_-")[:MAX_MODEL_NAME_LENGTH] or "model"


def _find_latest_version(model_directory: Path) -> Path | None:
    """Return the version directory with the highest number, or None if there is none."""
    version_directories = [path for path in model_directory.glob("*") if path.name.isdecimal()]
    return max(version_directories, key=lambda path: int(path.name), default=None)


def _check_can_add_bundle(bundle: Bundle, model_directory: Path, server: ServerOptions, force: bool) -> None:
    """Raise InputError unless `bundle` can become the next version of the model in `model_directory`."""
    bundle.check_built()
    check_outside_artifacts(model_directory, "-o")
    if not model_directory.exists():
        return

    latest_version = _find_latest_version(model_directory)
    if latest_version is None or not (latest_version / "bundle").is_dir():
        raise InputError(
            f"{model_directory} already exists, and `package` did not write it. Pass another --name or -o."
        )
    latest_manifest = read_manifest(latest_version / "bundle").model_dump()
    family = latest_manifest["family"]
    device = latest_manifest["device"]
    if family != bundle.manifest.family or device != bundle.manifest.device:
        raise InputError(
            f"{model_directory} is a {family} model on {device}, and {bundle.path} is not. Pass another --name."
        )

    config_path = model_directory / CONFIG_FILENAME
    if config_path.read_text() != server.format_config(bundle) and not force:
        if server != ServerOptions():
            raise InputError(f"{config_path} has different settings. Pass --force to overwrite it.")
        log_info(f"{config_path} is left unchanged")


def _resolve_requirements(repository: Path, bundles_by_model: Mapping[Path, Bundle]) -> list[str]:
    """Return the sorted requirements of every model's latest version, once the new bundles are added.

    One Python environment serves all of the repository's models.
    """
    previous_by_model = _read_repository_requirements(repository)
    added_by_model = {model: _parse_requirements(bundle.manifest) for model, bundle in bundles_by_model.items()}
    requirements_by_model = previous_by_model | added_by_model
    _check_pins_agree(requirements_by_model)
    requirements: set[Requirement] = set().union(*requirements_by_model.values())

    for model in added_by_model:
        for requirement in sorted(set(previous_by_model.get(model, ())) - requirements, key=str):
            log_info(
                f"{model.name}'s last version needs {requirement}, which requirements.txt no longer has. "
                "Remove that version."
            )

    # The two packages install the same module, and onnxruntime-gpu includes the CPU provider.
    if any(requirement.name == "onnxruntime-gpu" for requirement in requirements):
        requirements = {requirement for requirement in requirements if requirement.name != "onnxruntime"}
    return sorted(map(str, requirements))


def _read_repository_requirements(repository: Path) -> dict[Path, list[Requirement]]:
    """Return the requirements of the latest version of each model that `package` wrote, by model directory."""
    requirements_by_model = {}
    for model_directory in repository.glob("*"):
        latest_version = _find_latest_version(model_directory)
        if latest_version and (latest_version / "genrec_deploy").is_dir():
            manifest = read_manifest(latest_version / "bundle")
            assert isinstance(manifest, BundleManifest)
            requirements_by_model[model_directory] = _parse_requirements(manifest)
    return requirements_by_model


def _parse_requirements(manifest: BundleManifest) -> list[Requirement]:
    """Return the packages that a bundle's target needs at serving time."""
    assert manifest.built_for
    lines = get_target(manifest.target).list_requirements(manifest.device, manifest.built_for)
    return [Requirement(line) for line in lines]


def _check_pins_agree(requirements_by_model: Mapping[Path, Sequence[Requirement]]) -> None:
    """Raise InputError if two models pin one package to different exact versions."""
    first_pins: dict[str, tuple[Requirement, Path]] = {}
    for model, requirements in requirements_by_model.items():
        for requirement in requirements:
            if not any(specifier.operator == "==" for specifier in requirement.specifier):
                continue
            first_pin, first_model = first_pins.setdefault(canonicalize_name(requirement.name), (requirement, model))
            if requirement.specifier != first_pin.specifier:
                raise InputError(
                    f"{model.name} needs {requirement}, and {first_model.name} needs {first_pin}. "
                    "Export both with one version, and package them in one command."
                )


def _add_bundle(
    bundle: Bundle, model_directory: Path, server: ServerOptions, force: bool, first_version: int
) -> PackagedModel:
    """Write `bundle` as the model's next version, unless the latest version already holds it."""
    latest_version = _find_latest_version(model_directory)
    if latest_version is None:
        is_new = True
        version = first_version
        _create_model(bundle, model_directory, server, version)
    else:
        is_new = read_manifest(latest_version / "bundle").sha256 != bundle.manifest.sha256
        version = int(latest_version.name)
        if is_new:
            version += 1
            _create_version(bundle, model_directory, version)
        if force:
            with replace_file(model_directory / CONFIG_FILENAME) as file:
                file.write(server.format_config(bundle).encode())
    return PackagedModel(
        name=model_directory.name,
        version=version,
        new=is_new,
        bundle=str(bundle.path),
        sha256=bundle.manifest.sha256,
    )


def _create_model(bundle: Bundle, model_directory: Path, server: ServerOptions, version: int) -> None:
    """Atomically create a model with its configuration, its warm-up request and its first version."""
    with create_external_staging_directory(model_directory.parent) as staged_directory:
        _write_version_files(bundle, staged_directory / str(version))
        (staged_directory / CONFIG_FILENAME).write_text(server.format_config(bundle))
        _write_warmup_request(bundle, staged_directory / "warmup")
        commit_directory(staged_directory, model_directory)


def _create_version(bundle: Bundle, model_directory: Path, version: int) -> None:
    """Atomically add a version to an existing model."""
    with create_external_staging_directory(model_directory.parent) as staged_directory:
        _write_version_files(bundle, staged_directory)
        commit_directory(staged_directory, model_directory / str(version))


def _write_version_files(bundle: Bundle, version_directory: Path) -> None:
    """Write the bundle, model.py and a copy of this package.

    With the copy, the server needs no installation of genrec-deploy, and each version keeps the code that packaged it.
    """
    copy_artifact(bundle, version_directory / "bundle")
    (version_directory / "model.py").write_text(_read_template("model.py"), encoding="utf-8")
    _copy_serving_code(version_directory / "genrec_deploy")


def _copy_serving_code(destination: Path) -> None:
    """Copy the installed package, without bytecode caches and without `EXCLUDED_TOP_LEVEL_MODULES`."""
    with resources.as_file(resources.files("genrec_deploy")) as package_directory:

        def list_ignored_names(directory: str, names: list[str]) -> list[str]:
            ignored_names = ["__pycache__"]
            if Path(directory) == package_directory:
                ignored_names += [name for name in names if name.removesuffix(".py") in EXCLUDED_TOP_LEVEL_MODULES]
            return ignored_names

        shutil.copytree(package_directory, destination, ignore=list_ignored_names)


def _write_warmup_request(bundle: Bundle, warmup_directory: Path) -> None:
    """Write the family's warm-up request, which Triton sends to this version of the model and to every later one."""
    request = get_family(bundle.manifest.family).serving.build_warmup_request(read_golden_outputs(bundle))
    payload = json.dumps(request).encode()
    length_prefix = len(payload).to_bytes(4, "little")  # Triton's serialization of a TYPE_STRING element
    warmup_directory.mkdir()
    (warmup_directory / "request").write_bytes(length_prefix + payload)


def _read_template(filename: str) -> str:
    return (resources.files("genrec_deploy.pipeline.triton") / filename).read_text(encoding="utf-8")


def _write_generated_file(path: Path, text: str) -> None:
    """Write `text` to `path`, unless a file without `GENERATED_FILE_MARKER` is there."""
    if path.exists() and GENERATED_FILE_MARKER.encode() not in path.read_bytes():
        log_info(f"{path} is left unchanged: `package` did not write it")
        return
    with replace_file(path) as file:
        file.write(text.encode())
