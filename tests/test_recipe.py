"""What a resume compares."""

import pytest

import distsess as ds
from distsess.config.resuming import Free, rules_of
from distsess.config.sections import Section
from distsess.planning.prepare import prepare
from tests.support.toy import Toy

pytestmark = pytest.mark.slow

# As stored recipes have them.
SECTIONS = {
    "": "seed reproducible precision init_from task.name",
    "batch.": "size epoch_size shuffle drop_last",
    "optimizer.": "name lr clip_norm clip_step l1 l2 momentum_time_constant skip_spikes",
    "optimizer.schedule.": "type warmup over every factor floor",
    "validation.": "max_samples per_epoch every readings statistic metric goal min_improvement "
    "confidence require_train anneal_factor split",
}
ALWAYS = {prefix + key for prefix, keys in SECTIONS.items() for key in keys.split()}
ALWAYS |= {"samples in train", "samples in validation", "other files"}


@pytest.mark.parametrize(
    ("sections", "more"),
    [
        ({"test": {"batch_size": {"0 samples": 2}}, "validation": {"batch_size": 2}}, set()),
        ({"optimizer": {"eps": 0.1}}, {"optimizer.eps"}),
        ({"reproducible": True}, {"cluster.threads", "cluster.sharding", "batch.micro_size"}),
        (
            {"validation": {"batch_size": 2, "confidence": 0.9}},
            {"validation.batch_size", "validation.epoch_size"},
        ),
        ({"validation": {"batch_size": {"0 samples": 2}}}, {"validation.batch_size.0 samples"}),
    ],
)
def test_the_recipe_holds_the_fixed_keys(tmp_path, sections, more):
    job = prepare(ds.Config(run_dir=tmp_path, **sections), Toy(), (), fresh=False).job
    assert job.recipe.keys() == ALWAYS | more


def test_a_new_key_must_say_whether_it_may_change():
    class Inner(Section):
        said: Free[int] = 0
        unsaid: int = 0

    class Outer(Section):
        inner: Inner

    with pytest.raises(TypeError, match=r"inner\.unsaid must be annotated"):
        dict(rules_of(Outer))
