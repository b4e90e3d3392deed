# Any value in conf/ may be a table keyed by scale ({smoke, laptop, paper}), by dataset family ({fmnist, cifar10};
# custom data uses fmnist if it is grayscale, else cifar10) or by image size ({small, large}; large is above 96x96
# pixels). An override replaces the whole table. A table of lists is
# wrapped in ${oc.create:...}, because Hydra would otherwise try to merge an overriding list into it.
defaults:
  - _self_
  - dataset: fmnist_sample
  - defense: buzz2
  - adversary: strong
  - attack: standard
  - protocol: paper
  - scale: laptop
  - logger: offline
  - classifier
  - command_line
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

eps: null  # perturbation budget, such as 0.03 or 8/255; null: protocol.eps
norm: linf  # or l2
seed: 0
attack_seed: ${seed}  # seeds the adversary and the attacks, and not the defense
max_queries: null  # the attacker's query budget for each defense; null: unlimited
max_total_queries: null  # a hard cap on all images sent to each defense, scoring and retries included

device: auto  # or cpu, cuda, cuda:1, mps
precision: auto  # bfloat16 with AVX-512 BF16 or an NVIDIA GPU from Ampere on, else float32; or set either explicitly
threads: null  # null: all cores, divided among parallel jobs
cache_dir: outputs/cache  # null: disable the cache
progress: true
only_reported: false  # skip a defense variant that the paper does not report on this dataset

# What a job returns to Hydra's sweepers: a column of results.csv, averaged over the audited defense's rows.
objective:
  metric: defense_accuracy
  attack: null  # null: every attack that ran
  mode: null  # targeted or untargeted; null: both
