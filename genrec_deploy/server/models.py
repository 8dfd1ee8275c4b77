"""The bundles that a server has loaded, and their replacement when a path points to a new release."""

import gc
import os
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple
from weakref import WeakSet

from genrec_deploy.artifacts.manifest import BundleManifest, read_manifest
from genrec_deploy.core.errors import InputError
from genrec_deploy.core.family import Predictor
from genrec_deploy.core.logging import log_info
from genrec_deploy.runtime.recommender import Recommender

POLL_SECONDS = 0.5
RETRY_SECONDS = 30  # after a bundle fails to load, unless it changes first


class LoadedModel(NamedTuple):
    """One version of a model. A batch uses a single version from start to end.

    Attributes:
        sha256: The bundle's hash. A recommender has both of its bundles' hashes, separated by a comma.
    """

    predictor: Predictor
    sha256: str
    max_batch: int


class ModelStore:
    """Holds the current version of each bundle, by its directory's name.

    Attributes:
        models: It is replaced as a whole and never modified, so that a reader needs no lock.
        stage_names: The names of the retrieval model and of the ranker, or None unless there is exactly one of each.
    """

    def __init__(
        self, paths: Sequence[Path], load_model: Callable[[Path], Predictor], record_reload: Callable[[str, str], None]
    ) -> None:
        """Load every bundle. `record_reload` later takes a name, and "success" or "failure".

        Raises:
            InputError: If two bundles have one name, or as `load` does.
        """
        self.paths = {Path(os.path.normpath(path.absolute())).name: path.absolute() for path in paths}
        if len(self.paths) < len(paths):
            raise InputError(
                "two bundles have the same directory name, which is their name in URLs. Link one by another."
            )
        self.load_model = load_model
        self.record_reload = record_reload
        self.families = {name: _read_bundle_manifest(path).family for name, path in self.paths.items()}
        self.models = {name: self._load_version(name) for name in self.paths}
        self._failures: dict[str, tuple[str | None, float]] = {}  # name -> (the bundle's hash, the time of its retry)
        self._replaced_predictors: WeakSet[Predictor] = WeakSet()

        stages = [[name for name in self.paths if self.families[name] == family] for family in ("retrieval", "ranking")]
        self.stage_names = [names[0] for names in stages] if all(len(names) == 1 for names in stages) else None

    def get_model(self, name: str) -> LoadedModel:
        """Return the current version of the bundle `name`."""
        return self.models[name]

    def get_recommender(self) -> LoadedModel:
        """Return the current versions of both stages as one model. `stage_names` must be set."""
        assert self.stage_names
        retriever, ranker = map(self.models.__getitem__, self.stage_names)
        recommender = Recommender(retriever.predictor, ranker.predictor)  # type: ignore[arg-type]
        return LoadedModel(recommender, f"{retriever.sha256},{ranker.sha256}", ranker.max_batch)  # type: ignore[arg-type]

    def watch_paths(self, stop_event: threading.Event) -> None:
        """Reload changed bundles until `stop_event` is set."""
        while not stop_event.wait(POLL_SECONDS):
            self.reload_changed_bundles()

    def reload_changed_bundles(self) -> None:
        """Load each bundle whose path has a new hash, and then switch to all of them at once."""
        new_versions: dict[str, LoadedModel] = {}
        # A release may switch between the checks of two bundles, so check again after any load.
        while loaded := {name: model for name in self.paths if (model := self._load_if_changed(name, new_versions))}:
            new_versions |= loaded
        self._replaced_predictors.update(self.models[name].predictor for name in new_versions)
        self.models = self.models | new_versions
        # A model has reference cycles, and the collector does not count its native memory. A running batch may still
        # use it, so this repeats at each poll until it is freed.
        if self._replaced_predictors:
            gc.collect()
        for name, model in new_versions.items():
            self.record_reload(name, "success")
            log_info(f"{name}: now serving the bundle {model.sha256[:12]}")

    def _load_if_changed(self, name: str, new_versions: dict[str, LoadedModel]) -> LoadedModel | None:
        """Return the version at the bundle's path, or None if it is the latest loaded one or fails to load."""
        sha256 = None
        failed_sha256, retry_time = self._failures.get(name, (None, 0))
        is_retry_due = time.monotonic() >= retry_time
        try:
            sha256 = read_manifest(self.paths[name]).sha256
            if sha256 == (new_versions.get(name) or self.models[name]).sha256:
                self._failures.pop(name, None)
            elif sha256 != failed_sha256 or is_retry_due:
                return self._load_version(name)
        except Exception as error:  # whatever is wrong with the new bundle, the loaded one still works
            if sha256 != failed_sha256 or is_retry_due:
                self._failures[name] = sha256, time.monotonic() + RETRY_SECONDS
                self.record_reload(name, "failure")
                log_info(f"{name}: still serving the bundle {self.models[name].sha256[:12]}, because {error}")
        return None

    def _load_version(self, name: str) -> LoadedModel:
        while True:
            path = self.paths[name].resolve()  # one release, even if a link moves during the load
            manifest = _read_bundle_manifest(path)
            if manifest.family != self.families[name]:
                raise InputError(f"{path} is a {manifest.family} bundle, not a {self.families[name]} one.")
            predictor = self.load_model(path)
            if read_manifest(path).sha256 == manifest.sha256:  # otherwise `--force` replaced it meanwhile
                return LoadedModel(predictor, manifest.sha256, manifest.limits["max_batch"])


def _read_bundle_manifest(path: Path) -> BundleManifest:
    manifest = read_manifest(path)
    if not isinstance(manifest, BundleManifest):
        raise InputError(f"{path} is a checkpoint. Serve the bundle that `genrec-deploy export` makes of it.")
    return manifest
