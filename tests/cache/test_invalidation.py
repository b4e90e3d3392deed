"""The stages that a rerun recomputes after an edit to the source."""

from importlib.util import find_spec

import pytest

from blackbox_audit.cache import source_hash
from blackbox_audit.cache.stages import Stage
from blackbox_audit.defenses.loading import load_defense_specs
from blackbox_audit.pipeline.run import run_audit

TRAINING_AND_ATTACK_SUFFIXES = ("classifier", "member 0", "adversary", "fgsm untargeted", "cw untargeted")


@pytest.fixture(scope="module")
def run_cached_audit(build_config, load_small_dataset, tmp_path_factory):
    overrides = {
        "cache_dir": str(tmp_path_factory.mktemp("cache")),
        "adversary.rounds": 1,
        "attack.methods": ["fgsm", "cw"],
        "attack.modes": ["untargeted"],
    }
    config = build_config(overrides)

    def run_with_cache():
        run_audit(config, load_small_dataset("fmnist"), load_defense_specs(config))

    run_with_cache()
    return run_with_cache


@pytest.fixture
def rerun_after_edit(run_cached_audit, monkeypatch):
    """Append a line to the hashed source of each module, and return the recomputed training and attack stages."""
    computed_names, compute_stage = set(), Stage._compute_entry

    def record_and_compute_stage(stage, *arguments):
        computed_names.add(stage.context.name)
        return compute_stage(stage, *arguments)

    def edit_modules_and_rerun(*modules):
        sources = source_hash.read_sources()
        for module in modules:
            name = f"blackbox_audit.{module}"
            assert find_spec(name)
            if name in sources:
                monkeypatch.setitem(sources, name, sources[name] + b"\nEDITED = True\n")
        source_hash.compute_source_hash.cache_clear()
        run_cached_audit()
        return {name for name in computed_names if name.endswith(TRAINING_AND_ATTACK_SUFFIXES)}

    monkeypatch.setattr(Stage, "_compute_entry", record_and_compute_stage)
    yield edit_modules_and_rerun
    source_hash.compute_source_hash.cache_clear()


def test_editing_carlini_wagner_recomputes_only_that_attack(rerun_after_edit):
    assert rerun_after_edit("attacks.gradient.carlini_wagner") == {"buzz2: cw untargeted", "vanilla: cw untargeted"}


def test_editing_an_imported_module_recomputes_the_attacks_that_import_it(rerun_after_edit):
    assert rerun_after_edit("attacks.gradient.search") == {"buzz2: cw untargeted", "vanilla: cw untargeted"}


def test_editing_a_defense_recomputes_only_its_own_stages(rerun_after_edit):
    expected = {"BUZz member 0", "buzz2: adaptive adversary", "buzz2: fgsm untargeted", "buzz2: cw untargeted"}
    assert rerun_after_edit("defenses.buzz") == expected


def test_editing_the_adversary_retrains_its_surrogates_and_no_defense(rerun_after_edit):
    stage_names = ("adaptive adversary", "fgsm untargeted", "cw untargeted")
    expected = {f"{defense}: {name}" for defense in ("buzz2", "vanilla") for name in stage_names}
    assert rerun_after_edit("adversaries.jacobian") == expected


def test_editing_code_that_no_stage_runs_recomputes_nothing(rerun_after_edit):
    planning_modules = ["attacks.registry", "adversaries.registry", "config.attacks", "config.plan", "config.schema"]
    unused_modules = ["attacks.gradient.elastic_net", "attacks.transfer", "adversaries.strong", "defenses.odds"]
    assert rerun_after_edit(*planning_modules, *unused_modules, "results.record", "report") == set()


@pytest.mark.parametrize("module", ["defenses.odds", "adversaries.strong", "adversaries.pure"])
def test_other_training_stages_do_not_hash_carlini_wagner(module):
    imported_modules = source_hash.find_transitive_imports(f"blackbox_audit.{module}")
    assert "blackbox_audit.training.trainer" in imported_modules
    assert "blackbox_audit.attacks.gradient.carlini_wagner" not in imported_modules
