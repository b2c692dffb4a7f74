"""An error of GradLoc's while it records Megatron's schedule costs that step its measurement. All are planted."""

from importlib import import_module
from importlib.metadata import version

from support.hosts.scene import TAU, Job
from support.on_megatron.scene import QwenScene
from support.sabotage import ON_ANY_BACKEND, assert_survived, failing_in_turn

DESCRIBING = f"gradloc.hosts.{'verl_actor' if version('verl') == '0.7.0' else '_verl_batch'}.agg_loss"
OF_MEGATRON = ["state.RouterState", "passes.RandomState", "passes.Places", "routers.compact", "routers.loss_factor"]
LAST_STAGE = (3,)


def train(ranks, folder, targets, settings, **options):
    """One step for each target, which fails on one rank of the last stage, and one more with a planted token."""
    scenes = [QwenScene()] * len(targets) + [QwenScene().plant_mismatch(10, 5)]
    job = Job(folder, settings, options={"pp": 2, "ep": 2} | options)

    def on_rank():
        training = import_module("support.on_megatron.training")
        with failing_in_turn(targets if settings else [], LAST_STAGE) as measured:
            return measured, training.train(scenes, job)

    return tuple(map(list, zip(*ranks(4, on_rank), strict=True)))


def test_training_goes_on_unchanged(ranks, tmp_path):
    targets = [DESCRIBING, *ON_ANY_BACKEND, *(f"gradloc._backends.megatron.{name}" for name in OF_MEGATRON)]
    options = {"transformer": {"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.01}}
    measured, results = train(ranks, tmp_path / "on", targets, {"grad_norm_threshold": TAU}, **options)
    assert_survived(targets, LAST_STAGE, measured, results, train(ranks, tmp_path / "off", targets, None, **options)[1])


def test_under_a_loss_scale_an_unmeasured_step_is_no_overflow(ranks, tmp_path):
    scaler = {"use_precision_aware_optimizer": False, "initial_loss_scale": 4, "hysteresis": 1}
    options = {"megatron.dtype": "float16", "optim.override_optimizer_config": scaler}
    measured, results = train(
        ranks, tmp_path, [DESCRIBING], {"grad_norm_threshold": TAU, "on_spike": "skip"}, **options
    )
    assert measured == [[False, True]] * 4
    assert [(len(each.norms), each.loss_scale) for each in results] == [(1, 4)] * 4
