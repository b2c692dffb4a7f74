"""The `verl.plugins` entry point. verl imports it in every process, so it imports nothing of verl's or torch's.

It waits for five of verl's modules, and wraps a step of the set-up in each. The wrappers pass straight through unless
the actor's config holds a GradLoc setting. Without this module verl rejects those settings as unknown, so no process
can be asked for GradLoc and train without it.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gradloc._log import logger
from gradloc._settings import Settings, is_active
from gradloc.hosts import _startup
from gradloc.hosts._verl_settings import KEYS, STRATEGIES, STRATEGY_CHOICE, read_settings
from gradloc.hosts._wrapping import wrap

_REQUEST = "_gradloc_request"


def requested(actor_config: Any) -> Settings | None:
    """The settings in an actor's config, if they switch GradLoc on."""
    if all(actor_config.get(key) is None for key in KEYS):
        return None
    settings = read_settings(actor_config)
    return settings if is_active(settings) else None


def _build_actor_config(build: Callable[..., None], config: Any, *args: Any, **fields: Any) -> None:
    """verl's launcher gets here first, before Ray starts, and then each worker."""
    settings = requested({key: fields.pop(key, None) for key in KEYS})
    if settings is not None:
        strategy = fields.get("strategy") or type(config).strategy
        if strategy not in STRATEGIES:
            _startup.refuse(
                [
                    f"the actor's strategy is {strategy}, whose engine has no hooks. Use {STRATEGY_CHOICE}, or set "
                    "++actor_rollout_ref.actor.spike_detection=False"
                ]
            )
    build(config, *args, **fields)
    if settings is not None:
        # Of the actor's config, only the engine's part reaches the training worker.
        object.__setattr__(config.engine, _REQUEST, (settings, config))


def _build_worker(build: Callable[..., None], worker: Any, *args: Any, **kwargs: Any) -> None:
    build(worker, *args, **kwargs)
    if request := getattr(getattr(worker, "engine_config", None), _REQUEST, None):
        if worker.engine_config.strategy == "megatron":
            from gradloc.hosts._verl_megatron_engine import MegatronEngineHooks

            MegatronEngineHooks(worker, *request)
        else:
            from gradloc.hosts._verl_fsdp_engine import FsdpEngineHooks

            FsdpEngineHooks(worker, *request)


def _build_trainer(build: Callable[..., None], trainer: Any, *args: Any, **kwargs: Any) -> None:
    build(trainer, *args, **kwargs)
    if requested(trainer.config.actor_rollout_ref.actor):
        from gradloc.hosts._verl_trainer import attach

        attach(trainer)


def _actor_configs(module: ModuleType) -> list[type]:
    return [each for each in vars(module).values() if isinstance(each, type) and issubclass(each, module.ActorConfig)]


# For each module: its classes, their method, and what goes around it.
_HOOKS: dict[str, tuple[Callable[[ModuleType], Sequence[type]], str, Callable[..., None]]] = {
    "verl.workers.config.actor": (_actor_configs, "__init__", _build_actor_config),
    "verl.workers.engine_workers": (lambda module: [module.TrainingWorker], "__init__", _build_worker),
    "verl.trainer.ppo.v1.trainer_base": (lambda module: [module.PPOTrainer], "__init__", _build_trainer),
    "verl.trainer.ppo.ray_trainer": (lambda module: [module.RayPPOTrainer], "__init__", _build_trainer),
    # The one-step-off and fully asynchronous trainers never call their base's constructor.
    "verl.experimental.separation.ray_trainer": (
        lambda module: [module.SeparateRayPPOTrainer],
        "_init_resource_pools",
        _build_trainer,
    ),
}


def _hook(module: ModuleType) -> None:
    classes, method, around = _HOOKS[module.__name__]
    try:
        for each in classes(module):
            wrap(each, method, around)
    except AttributeError:
        # Another version of verl must still import. If it is asked for GradLoc, it fails on the unknown settings, or
        # its trainer finds that no worker has attached.
        logger.debug("GradLoc found no place for its hooks in %s", module.__name__, exc_info=True)


class _AfterImport(MetaPathFinder):
    """Importing those modules here would cost every process seconds, and fix the platform before other plugins can."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Hooking(spec.loader)
        return spec


class _Hooking(Loader):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _hook(module)


sys.meta_path.insert(0, _AfterImport())
for _name in _HOOKS.keys() & sys.modules.keys():  # an external module or an earlier plugin has imported it
    _hook(sys.modules[_name])
