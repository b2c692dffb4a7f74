"""What the launcher says of vLLM's options, against the parser that verl gives them to."""

import json
import re
import sys

import pytest
from launch.launching import ACTOR, ROLLOUT, dry_run

from gradloc._tools.demo import isolation, vllm_run
from gradloc._tools.launch import engine
from gradloc._tools.launch.preflight import compose

pytestmark = pytest.mark.slow

EXTRA = f"+{ROLLOUT}.engine_kwargs.vllm"
REPLAY = f"{ROLLOUT}.enable_rollout_routing_replay=True"
R3 = ["--backend=megatron", f"{ACTOR}.router_replay.mode=R3"]
CASES = {
    "default": [],
    "routes": [REPLAY],
    "graphs": [f"{ROLLOUT}.cudagraph_capture_sizes=[1,2]"],
    "graphs, cured": [f"{EXTRA}.compilation_config.cudagraph_capture_sizes=[1,2]"],
    "misspelt": [f"{EXTRA}.swap_spce=2"],
    "unknown": [f"{EXTRA}.enable_return_routed_experts=True"],
    "unknown but off": [f"{EXTRA}.enable_return_routed_experts=False"],
    "known": [f"{EXTRA}.swap_space=2", f"{EXTRA}.no_enable_log_requests=True", f"{EXTRA}.uvicorn_log_level=info"],
}
REFUSED = {"routes", "graphs", "misspelt", "unknown"}
# verl's own server builds and parses each command. It is stopped where it would start the engine.
PARSE = """
import asyncio, json, sys, types, ray
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServerBase

async def start(arguments):
    print("OPTIONS", json.dumps(list(vars(arguments))))

ray.get = list
for name, config in json.load(open(sys.argv[1])).items():
    server = types.SimpleNamespace(workers=[], replica_rank=1, node_rank=0, nnodes=1, run_server=start)
    server.config = omega_conf_to_dataclass(OmegaConf.create(config))
    server.model_config = types.SimpleNamespace(trust_remote_code=False, lora_rank=0, local_path="model")
    try:
        asyncio.run(vLLMHttpServerBase.launch_server(server))
    except SystemExit:
        print("REFUSED", name)
"""


@pytest.fixture(scope="module")
def config_of(patched_verl):
    def composed(*arguments):
        words = [word for word in dry_run(*arguments) if not word.startswith("--")]
        return compose(patched_verl / "verl", words, "megatron" if R3[0] in arguments else "fsdp")

    return composed


@pytest.fixture(scope="module")
def parsed(config_of, tmp_path_factory):
    from omegaconf import OmegaConf

    folder = tmp_path_factory.mktemp("options")
    rollouts = {name: config_of(*arguments).actor_rollout_ref.rollout for name, arguments in CASES.items()}
    plain = {name: OmegaConf.to_container(rollout, resolve=True) for name, rollout in rollouts.items()}
    (folder / "cases.json").write_text(json.dumps(plain))
    environment = vllm_run.register_platform(folder) | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    environment["VERL_USE_EXTERNAL_MODULES"] = "gradloc._tools.demo.cpu_verl_vllm"
    lines = []
    command = [sys.executable, "-c", PARSE, str(folder / "cases.json")]
    assert isolation.run(command, environment, on_line=lines.append, timeout=600) == 0, "".join(lines[-40:])
    return "".join(lines)


def test_the_launcher_refuses_just_what_vllm_cannot_start_with(config_of, parsed):
    ours = {name for name, arguments in CASES.items() if list(engine.problems(config_of(*arguments)))}
    assert ours == set(re.findall(r"REFUSED (.*)", parsed)) == REFUSED


def test_the_launcher_knows_every_option_of_the_real_parser(parsed):
    no_options = {"subparser", "dispatch_function", "model_tag", "distributed_executor_backend"}
    assert set(json.loads(re.search(r"OPTIONS (.*)", parsed)[1])) - no_options <= engine.vllm_options()


@pytest.mark.parametrize("arguments", [[REPLAY], R3, [*R3, REPLAY]])
def test_the_cure_for_routes_that_vllm_cannot_return_leaves_no_problem(config_of, arguments):
    (problem,) = engine.problems(config_of(*arguments))
    assert "vLLM 0.12.0 cannot return the rollout's routes" in problem
    assert not list(engine.problems(config_of(*arguments, *re.findall(r"\S+=\w+", problem))))


@pytest.mark.parametrize(("case", "cure"), [("misspelt", "mean swap_space?"), ("graphs", *CASES["graphs, cured"])])
def test_a_refusal_names_what_to_write(config_of, case, cure):
    (problem,) = engine.problems(config_of(*CASES[case]))
    assert cure in problem
