"""Give a test's batches the fields of a reward function and a validation score, in the forms that verl has for them."""

import math
from contextlib import contextmanager
from importlib.metadata import version
from unittest import mock

import numpy as np

from support.hosts.scene import GROUP, ROWS

PROMPTS = range(ROWS // GROUP)


def fields_of(prompt):
    return {"score": 9.0, "acc": prompt == 0, "judge": None if prompt == 0 else prompt / 4, "pred": "text"}


EXPECTED = {
    "gradloc/reward_part/acc": 1 / len(PROMPTS),
    "gradloc/reward_part/judge": sum(PROMPTS) / 4 / (len(PROMPTS) - 1),
    "gradloc/health/validation": 0.5,
}


def found_in(metrics):
    ours = ((name, np.mean(each)) for name, each in metrics.items() if "/reward_part/" in name or name in EXPECTED)
    return {name: float(value) for name, value in ours if not math.isnan(value)}


def _columns(prompts):
    return {name: np.array([fields_of(prompt)[name] for prompt in prompts]) for name in fields_of(0)}


@contextmanager
def with_fields(*, as_columns):
    """Only verl's newest trainer keeps a row's fields together. The score goes through verl's own `Tracking`."""
    from verl import DataProto
    from verl.utils import tensordict_utils
    from verl.utils.tracking import Tracking

    from gradloc.hosts._verl_rewards import validation

    scores, from_dict, get_tensordict = validation(), DataProto.from_dict, tensordict_utils.get_tensordict
    logged = {"val-core/a/acc/mean@1": 0.25, "val-core/b/acc/mean@1": 0.75, "val-aux/a/reward/mean@1": 9.0}
    Tracking("project", "run", []).log(logged, 0)
    meta = scores.take() | ({"reward_extra_keys": list(fields_of(0))} if as_columns else {})

    def old(tensors, columns=None, meta_info=None):
        return from_dict(tensors, columns | _columns(columns["index"]), meta_info=meta_info | meta)

    def new(columns=None, options=None, **named):
        if named or "extra_info" not in columns:
            return get_tensordict(*(each for each in (columns, options) if each is not None), **named)
        prompts = [each["index"] for each in columns["extra_info"]]
        if not as_columns:
            extras = [{"reward_extra_info": fields_of(prompt)} for prompt in prompts]
            return get_tensordict(columns | {"extra_fields": extras}, options | meta)
        batch = get_tensordict(columns, options)
        added = from_dict({"responses": columns["responses"]}, _columns(prompts), meta_info=meta)
        with mock.patch.object(tensordict_utils, "get_tensordict", get_tensordict):
            return batch.update(added.to_tensordict())

    patched = (DataProto, "from_dict", old) if version("verl") == "0.7.0" else (tensordict_utils, "get_tensordict", new)
    with mock.patch.object(*patched):
        yield
