"""The evaluation of one defense: defense -> oracle -> adversary -> attacks -> metrics.

A stage's seed is derived from its name, so renaming a stage changes results.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from blackbox_audit.adversaries.registry import get_adversary
from blackbox_audit.adversaries.surrogates import SurrogateEnsemble, predict_labels, summarize_architecture
from blackbox_audit.attacks.norms import get_norm
from blackbox_audit.cache.stages import Stage, StageRunner
from blackbox_audit.config.plan import PlannedAttack, requires_surrogate_training
from blackbox_audit.constants import NULL
from blackbox_audit.defenses.build_context import DefenseBuildContext
from blackbox_audit.defenses.loading import DefenseSpec
from blackbox_audit.errors import AuditError
from blackbox_audit.oracle.behavior import SOURCE_IMAGES_PER_PROBE, configure_oracle, probe_defense
from blackbox_audit.oracle.layout import validate_channel_layout
from blackbox_audit.oracle.session import Oracle, compute_diagnostics, label_images
from blackbox_audit.pipeline.adversary_stage import define_surrogates_stage, define_training_stage
from blackbox_audit.pipeline.attack_stage import define_attack_stage
from blackbox_audit.pipeline.cascade import find_previous_result, merge_with_previous_result
from blackbox_audit.pipeline.defense_stage import define_oracle_stage
from blackbox_audit.pipeline.preparation import AuditInputs
from blackbox_audit.pipeline.reference_model import equals_white_box_attack, load_reference_model
from blackbox_audit.pipeline.scoring import Scorer, to_numpy, validate_clean_predictions
from blackbox_audit.pipeline.targets import draw_targets, list_target_classes
from blackbox_audit.pipeline.user_examples import UserExamples
from blackbox_audit.results.metrics import AttackResult, Evaluation, select_worst_cases
from blackbox_audit.torch_utils.images import to_float_images


class Evaluator:
    """`evaluation` contains the results finished so far. `selection_indices` index `inputs.dataset.test_images`."""

    def __init__(
        self,
        inputs: AuditInputs,
        stages: StageRunner,
        defense: DefenseSpec,
        baseline: DefenseSpec | None,
        log_message: Callable[[str], None],
    ) -> None:
        config = inputs.config
        self.inputs, self.config, self.dataset, self.defense = inputs, config, inputs.dataset, defense
        self.baseline, self.log_message = baseline, log_message
        self.defense_stages = stages.create_scope(defense.config.name, config.seed)
        self.attack_stages = stages.create_scope(defense.config.name, config.attack_seed)
        self.build_context = DefenseBuildContext(
            stages.create_scope("", config.seed), inputs.dataset, config.classifier
        )
        self.evaluation = Evaluation(defense.config, defense.is_baseline, config.norm, config.effective_eps)
        self.reference_models: dict[str, Stage[nn.Module | None] | None] = {}  # by attack name

    def evaluate_defense(self) -> None:
        oracle = self._probe_behavior(
            define_oracle_stage(self.defense, self.build_context, self.config.max_total_queries)
        )
        self._score_clean_images(oracle)
        attacks = self._select_attacks()
        surrogates = self._train_surrogates(oracle) if requires_surrogate_training(self.config, attacks) else None

        scorer, results = Scorer(self.attack_stages, oracle, self.evaluation), self.evaluation.attack_results
        for attack in attacks:
            results.append(self._run_attack(attack, surrogates, scorer))
        if self.inputs.user_examples:
            results.append(self._score_user_examples(self.inputs.user_examples, scorer))
        for threat_model, arrays in select_worst_cases(self.evaluation).items():
            arrays["answers"] = scorer.score_examples(f"{threat_model} headline", arrays, arrays["answers"])
            self.evaluation.worst_cases[threat_model] = arrays

    def _probe_behavior(self, oracle: Stage[Oracle]) -> Stage[Oracle]:
        """Return the oracle, configured for a stateful defense. The paper's attacks on its defenses need no probe."""
        user_function, plan = self.defense.user_function, self.inputs.plan
        if user_function is None and all(
            attack.spec.is_paper_attack or attack.spec.is_control for attack in plan.attacks
        ):
            return oracle
        stages = self.defense_stages
        pixel_scale = get_norm(self.config.norm).compute_pixel_scale(self.dataset.image_shape)
        behavior = stages.run_stage(
            "behavior",
            probe_defense,
            oracle=oracle,
            images=self.inputs.attacker_dataset.train_images[: SOURCE_IMAGES_PER_PROBE * plan.probe_count],
            probe_count=plan.probe_count,
            noise_scale=self.config.effective_eps * pixel_scale,
            has_reset=bool(user_function and user_function.reset),
        )
        self.evaluation.is_randomized = behavior["is_randomized"]
        self.evaluation.is_stateful = behavior["state_handling"] != "none"
        self.evaluation.probe_query_count = behavior["query_count"]
        return stages.define_stage(
            "oracle", configure_oracle, stored=False, oracle=oracle, state_handling=behavior["state_handling"]
        )

    def _score_clean_images(self, oracle: Stage[Oracle]) -> None:
        name, evaluation = self.defense.config.name, self.evaluation
        stages = self.defense_stages
        images, labels = self.dataset.test_images, self.dataset.test_labels
        predictions = stages.run_stage("clean test set", label_images, oracle=oracle, images=images)
        if self.defense.user_function:
            evaluation.probe_query_count += stages.run_stage(
                "channel layout",
                validate_channel_layout,
                oracle=oracle,
                images=images,
                labels=labels,
                predictions=predictions,
                max_queries=self.inputs.plan.max_probe_queries - evaluation.probe_query_count,
            )
        validate_clean_predictions(name, predictions, labels)
        evaluation.clean = {
            "indices": self.inputs.test_indices,
            "labels": to_numpy(labels),
            "answers": to_numpy(predictions),
        }
        evaluation.diagnostics = stages.run_stage(
            "diagnostics", compute_diagnostics, oracle=oracle, images=images, labels=labels
        )
        self.log_message(
            f"{name}: clean accuracy {evaluation.clean_accuracy:.1%}, "
            f"rejection rate {evaluation.rejection_rate:.1%}, on {len(labels):,} test images."
        )

    def _select_attacks(self) -> list[PlannedAttack]:
        """Return the attacks that can run on this defense, and record the reason for each that cannot."""
        attacks = []
        for attack in self.inputs.plan.attacks:
            if equals_white_box_attack(attack.spec, self.defense):
                continue
            reference_model = load_reference_model(
                attack.spec, self.defense, self.baseline, self.build_context, self.config.max_total_queries
            )
            if skip_reason := self._find_skip_reason(attack) or reference_model.skip_reason:
                self.evaluation.skipped_attacks[attack.method] = skip_reason
            else:
                self.reference_models[attack.method] = reference_model.stage
                attacks.append(attack)
        return attacks

    def _find_skip_reason(self, attack: PlannedAttack) -> str | None:
        if attack.spec.requires_surrogates and not self.config.adversary.has_surrogates:
            return "There is no surrogate. For images of this size, name a pretrained one in adversary.surrogates."
        if self.evaluation.is_randomized and not attack.spec.supports_randomized_defense:
            return "The defense is randomized, and this attack requires deterministic predictions."
        if attack.spec.uses_oracle and attack.max_query_count == 0:
            return "The query budget leaves no query for each image."
        return None

    def _train_surrogates(self, oracle: Stage[Oracle]) -> Stage[SurrogateEnsemble]:
        stages, evaluation, dataset = self.attack_stages, self.evaluation, self.inputs.attacker_dataset
        user_surrogates, budget = self.inputs.user_surrogates, self.inputs.plan.surrogate_queries
        training = define_training_stage(stages, self.config, dataset, oracle, budget, user_surrogates)
        surrogates = define_surrogates_stage(stages, self.config.adversary, dataset, training, user_surrogates)
        evaluation.attacker_image_count = training.value["attacker_image_count"]
        evaluation.rounds = training.value["rounds"]
        predictions = stages.run_stage("agreement", predict_labels, surrogates=surrogates, images=dataset.test_images)
        oracle_labels = evaluation.clean["answers"]
        evaluation.fidelity = float((to_numpy(predictions) == oracle_labels)[oracle_labels != NULL].mean())
        evaluation.synthetic_model = stages.run_stage("synthetic model", summarize_architecture, surrogates=surrogates)
        return surrogates

    def _run_attack(
        self, attack: PlannedAttack, surrogates: Stage[SurrogateEnsemble] | None, scorer: Scorer
    ) -> AttackResult:
        selection_indices = np.flatnonzero(self._compute_eligible_mask())[: attack.images]
        labels, target_arrays = self.evaluation.clean["labels"][selection_indices], {}
        if attack.targeted:
            test_indices, classes = self.inputs.test_indices[selection_indices], list_target_classes(self.dataset)
            target_arrays["targets"] = draw_targets(test_indices, labels, classes, self.config.attack_seed)
        previous_result = find_previous_result(attack, self.evaluation.attack_results)
        is_pending = ~previous_result.arrays["solved"] if previous_result else np.ones(len(selection_indices), bool)
        examples = define_attack_stage(
            self.attack_stages,
            attack,
            self._get_clean_images(selection_indices[is_pending]),
            torch.from_numpy(target_arrays.get("targets", labels)[is_pending]).to(self.attack_stages.context.device),
            self.dataset.num_classes,
            surrogates,
            self.reference_models[attack.method],
            scorer.oracle,
            bool(self.evaluation.is_randomized),
            self.inputs.plan.selection_queries,
        ).value
        arrays = {name: to_numpy(tensor) for name, tensor in examples.items()}
        if previous_result:
            arrays = merge_with_previous_result(arrays, previous_result)
        return self._score_examples(attack, selection_indices, arrays | target_arrays, scorer)

    def _score_user_examples(self, examples: UserExamples, scorer: Scorer) -> AttackResult:
        selection_indices = to_numpy(examples.selection_indices)
        eligible_mask = self._compute_eligible_mask()[selection_indices]
        if not eligible_mask.any():
            raise AuditError(
                f"examples: {self.defense.config.name} misclassifies or rejects the clean image of every example, "
                "so none can be scored."
            )
        arrays = {"adversarial": to_numpy(examples.adversarial)[eligible_mask]}
        if examples.targets is not None:
            arrays["targets"] = to_numpy(examples.targets)[eligible_mask]
        return self._score_examples(
            examples.build_planned_attack(self.config), selection_indices[eligible_mask], arrays, scorer
        )

    def _score_examples(
        self, attack: PlannedAttack, selection_indices: np.ndarray, examples: dict[str, np.ndarray], scorer: Scorer
    ) -> AttackResult:
        arrays = {
            "indices": self.inputs.test_indices[selection_indices],
            "labels": self.evaluation.clean["labels"][selection_indices],
            "clean": to_numpy(self._get_clean_images(selection_indices)),
            **examples,
        }
        first_predictions = arrays.pop("first_predictions", None)
        arrays["answers"] = scorer.score_examples(f"{attack.stage_name}, verdicts", arrays, first_predictions)
        return AttackResult(attack, arrays, self.evaluation.clean_correct_mask[selection_indices])

    def _get_clean_images(self, selection_indices: np.ndarray) -> Tensor:
        return to_float_images(self.dataset.test_images[torch.from_numpy(selection_indices)])

    def _compute_eligible_mask(self) -> np.ndarray:
        """An adversary without oracle access cannot identify the correctly classified images, so it attacks all."""
        return self.evaluation.clean_correct_mask | (not get_adversary(self.config.adversary.name).uses_oracle)
