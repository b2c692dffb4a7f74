"""Start two Ray nodes on loopback, and run launches on them one after the other. Run it only through `isolation`.

    python two_nodes.py cluster PORT OTHER_PYTHON PLAN.json

Each node runs its workers with the Python that started it. The isolation's settings keep Ray on loopback, and
`ray start` adds no node under them. So the nodes start as they do in Ray's own `cluster_utils`.
"""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import ray
from ray._private.node import Node
from ray._private.parameter import RayParams

# verl wants a GPU and three CPUs for each rank. Ray's resources are only names.
NODE = {"num_cpus": 5, "num_gpus": 1, "object_store_memory": 200_000_000, "min_worker_port": 0, "max_worker_port": 0}


def cluster(port, other_python, plan):
    # The cluster's token goes into the isolation's temporary home folder, which both nodes share.
    generate = [sys.executable, "-m", "ray.scripts.scripts", "get-auth-token", "--generate"]
    subprocess.run(generate, stdout=subprocess.DEVNULL, check=True)
    head = Node(RayParams(gcs_server_port=int(port), include_dashboard=False, **NODE), head=True)
    join = [other_python, __file__, "join", head.gcs_address]
    with subprocess.Popen(join, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as other:
        assert "joined\n" in other.stdout
        Path(plan).with_name("nodes.json").write_text(json.dumps(survey(head.gcs_address)))
        for command, log in json.loads(Path(plan).read_text()):
            with open(log, "w") as output:
                subprocess.run(command, stdout=output, stderr=output, check=True)


def survey(address):
    """For each node, the environment of its workers, and whether they can import gradloc when it is not sent."""
    look = ray.remote(lambda: (Path(sys.prefix).name, bool(find_spec("gradloc"))))
    with ray.init(address):
        places = [{"ray.io/node-id": node["NodeID"]} for node in ray.nodes()]
        return dict(ray.get([look.options(label_selector=place).remote() for place in places]))


def join(address):
    Node(RayParams(gcs_address=address, node_manager_port=0, include_log_monitor=False, **NODE), head=False)
    print("joined", flush=True)
    sys.stdin.read()  # The node lasts until the head's script closes this pipe.


if __name__ == "__main__":
    {"cluster": cluster, "join": join}[sys.argv[1]](*sys.argv[2:])
