"""Distill, export and verify generative recommenders.

`load` returns a model to predict with, and `Recommender` chains a retrieval model and a ranker. `genrec_deploy.api`
has one function for each command. `ModuleSpec` describes a module of your own.
"""

from typing import TYPE_CHECKING, Any

from genrec_deploy.core.errors import Error, GateError, InputError, MachineError

if TYPE_CHECKING:
    from genrec_deploy.module.spec import ModuleSpec
    from genrec_deploy.runtime.loader import load
    from genrec_deploy.runtime.recommender import Recommender

__all__ = ["Error", "GateError", "InputError", "MachineError", "ModuleSpec", "Recommender", "load"]


def __getattr__(name: str) -> Any:
    # The command line imports this package, and `--help` must not wait for numpy to import.
    if name == "load":
        from genrec_deploy.runtime.loader import load

        return load
    if name == "Recommender":
        from genrec_deploy.runtime.recommender import Recommender

        return Recommender
    if name == "ModuleSpec":
        from genrec_deploy.module.spec import ModuleSpec

        return ModuleSpec
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
