# The resolvers random_suffix, path_component and job_hash are defined in blackbox_audit/cli/directories.py.
hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_${path_component:${hydra.runtime.choices.dataset}}_${path_component:${hydra.runtime.choices.defense}}_${random_suffix:}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep_${random_suffix:}
    # A hash of the overrides, not the job index, so that a different sweep into this directory overwrites no other job.
    subdir: ${path_component:${hydra.runtime.choices.dataset}}-${path_component:${hydra.runtime.choices.defense}}-${path_component:${hydra.runtime.choices.adversary}}-${job_hash:${hydra.overrides.task}}
  output_subdir: null  # run.json stores the config
  job:
    name: blackbox-audit
    chdir: false
  callbacks:
    output_directory:
      _target_: blackbox_audit.cli.directories.OutputDirectoryCallback
    sweep:
      _target_: blackbox_audit.cli.sweep.SweepCallback
  help:
    app_name: blackbox-audit
    template: |
      ${hydra.help.app_name}: evaluate an image classifier's defense against hard-label black-box attacks.
      In a checkout, the same command is python -m src.main.

      == Groups: select with GROUP=OPTION (+experiment, +launcher and +sweeper require the plus sign) ==

      $APP_CONFIG_GROUPS
      == Common keys ==

      eps  seed  attack_seed  max_queries  device  precision  threads  cache_dir  hydra.run.dir  hydra.sweep.dir
      dataset.root  adversary.data_fraction  adversary.rounds  adversary.jacobian_step  attack.images  attack.queries
      Add --cfg job to any command to list every key.

      == Examples ==

      The paper's attack on BUZz and on the undefended classifier:
        ${hydra.help.app_name} +experiment=fmnist_buzz
      A custom defense on a custom dataset:
        ${hydra.help.app_name} defense=custom defense.function=model.py:defend dataset=custom dataset.root=images eps=0.03
      A sweep over the step size of the Jacobian augmentation (the paper's lambda):
        ${hydra.help.app_name} -m +experiment=fmnist_buzz attack=mim adversary.jacobian_step=0.05,0.1,0.2
