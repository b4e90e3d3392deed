import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest
import torch

from blackbox_audit.cache.context import StageContext
from blackbox_audit.cache.stages import Stage, StageRunner
from blackbox_audit.defenses.loading import load_defense_specs
from blackbox_audit.pipeline.run import run_audit

CALLED_STAGES = []


def draw_samples(context, size=1000, delay_seconds=0.0, dependency=None):
    CALLED_STAGES.append(context.name)
    time.sleep(delay_seconds)
    context.log({"size": size})
    return torch.rand(size)


@pytest.fixture(autouse=True)
def clear_called_stages():
    CALLED_STAGES.clear()


def test_value_is_independent_of_cache_state_and_order(tmp_path):
    logged_metrics, rng_state = [], torch.get_rng_state()
    context = StageContext(log=logged_metrics.append)
    cached_values = {name: StageRunner(context, tmp_path).run_stage(name, draw_samples) for name in "abab"}
    assert CALLED_STAGES == ["a", "b"]
    assert logged_metrics == [{"a/size": 1000}, {"b/size": 1000}] * 2
    uncached_values = {name: StageRunner(StageContext()).run_stage(name, draw_samples) for name in "ba"}
    torch.testing.assert_close(uncached_values, cached_values, rtol=0, atol=0)
    assert not torch.equal(cached_values["a"], cached_values["b"])
    assert torch.equal(rng_state, torch.get_rng_state())


@pytest.mark.parametrize(
    "corrupt",
    [lambda content: content[:-50], lambda content: b"", lambda content: content[:2000] + b"XXXX" + content[2004:]],
)
def test_corrupt_entry_is_recomputed(tmp_path, corrupt):
    expected = StageRunner(StageContext(), tmp_path).run_stage("a", draw_samples)
    (entry_path,) = tmp_path.rglob("*.pt")
    entry_path.write_bytes(corrupt(entry_path.read_bytes()))
    assert torch.equal(StageRunner(StageContext(), tmp_path).run_stage("a", draw_samples), expected)
    assert len(CALLED_STAGES) == 2


def test_parallel_jobs_compute_an_entry_once(tmp_path):
    def run_job():
        StageRunner(StageContext(), tmp_path).run_stage("a", draw_samples, delay_seconds=0.2)

    threads = [threading.Thread(target=run_job) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert CALLED_STAGES == ["a"]


def test_dependent_stages_inherit_the_cache_directory(tmp_path):
    runner = StageRunner(StageContext(), tmp_path / "shared")
    root = runner.define_stage("root", draw_samples, stored=False, cache_directory=tmp_path / "private")
    runner.run_stage("leaf", draw_samples, dependency=runner.define_stage("middle", draw_samples, dependency=root))
    runner.run_stage("independent", draw_samples)
    assert [len(list((tmp_path / name).rglob("*.pt"))) for name in ("private", "shared")] == [2, 1]


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


class TestInvalidation:
    ATTACK_STAGES = frozenset({"buzz2: fgsm untargeted", "vanilla: fgsm untargeted"})
    SURROGATE_STAGES = frozenset({"buzz2: adaptive adversary", "vanilla: adaptive adversary"})

    @pytest.fixture
    def find_recomputed_stages(self, build_config, load_small_dataset, cache_directory, monkeypatch):
        """A function that returns the training and attack stages that a run computes after the default run."""
        computed_names, compute_entry = [], Stage._compute_entry

        def record_and_compute_entry(stage, *args):
            computed_names.append(stage.context.name)
            return compute_entry(stage, *args)

        def run_and_list_stages(overrides=None, dataset=None):
            defaults = {"cache_dir": str(cache_directory), "adversary.rounds": 2, "attack.modes": ["untargeted"]}
            config = build_config({**defaults, **(overrides or {})}, attack="fgsm")
            computed_names.clear()
            run_audit(config, dataset or load_small_dataset("fmnist"), load_defense_specs(config))
            suffixes = ("classifier", "member 0", "adversary", "fgsm untargeted")
            return {name for name in computed_names if name.endswith(suffixes)}

        monkeypatch.setattr(Stage, "_compute_entry", record_and_compute_entry)
        run_and_list_stages()
        return run_and_list_stages

    def test_changed_eps_reuses_the_surrogate(self, find_recomputed_stages):
        assert find_recomputed_stages() == set()
        assert find_recomputed_stages({"eps": 0.1}) == self.ATTACK_STAGES

    def test_changed_jacobian_step_reuses_the_defense(self, find_recomputed_stages):
        assert find_recomputed_stages({"adversary.jacobian_step": 0.2}) == self.ATTACK_STAGES | self.SURROGATE_STAGES

    def test_one_changed_pixel_recomputes_all_stages(self, find_recomputed_stages, load_small_dataset):
        dataset = load_small_dataset("fmnist")
        images = dataset.train_images.clone()
        images[-1, 0, 0, 0] += 1
        expected = self.ATTACK_STAGES | self.SURROGATE_STAGES | {"vanilla classifier", "BUZz member 0"}
        assert find_recomputed_stages(dataset=replace(dataset, train_images=images)) == expected

    def test_entries_load_with_weights_only_in_a_new_process(self, find_recomputed_stages, cache_directory):
        script = "import sys, torch; print(len([torch.load(path, weights_only=True) for path in sys.argv[1:]]))"
        entry_paths = list(cache_directory.rglob("*.pt"))
        assert int(subprocess.check_output([sys.executable, "-c", script, *entry_paths])) == len(entry_paths) > 20
