# Not in the paper: a surrogate ensemble with the adaptive adversary's images and query budget.
# See docs/standard-attack.md.
name: strong
images:  # pool size
  small: {smoke: 128, laptop: 5000, paper: {fmnist: 60000, cifar10: 50000}}
  large: {smoke: 32, laptop: 1000, paper: 5000}
data_fraction: 1.0  # fraction of the pool available to the attacker
rounds: {small: {smoke: 2, laptop: 4, paper: 4}, large: 1}
# Trained from scratch, which on large images transfers no better than noise.
copies: "${oc.create:{large: [], small: {smoke: [mlp, row_cnn, robust_cnn],
  laptop: [mlp, mlp, row_cnn, row_cnn, row_cnn, row_cnn, cnn, robust_cnn, robust_cnn],
  paper: [mlp, mlp, row_cnn, row_cnn, row_cnn, row_cnn, cnn, robust_cnn, robust_cnn]}}}"
robust_radius: 0.2  # a robust_cnn is trained adversarially in the last round, at this multiple of eps
surrogates: []  # added to copies: names of timm models, which are downloaded, or FILE.py:NAME of a module
learn_rejections: true
probe_reach: 2.0  # maximum perturbation of a query image, as a multiple of eps
probe_steps: 2
width: {smoke: 8, laptop: 16, paper: 64}
final_epochs: {smoke: 1, laptop: 3, paper: 20}  # replaces recipe.epochs in the last round
recipe:  # for each of copies in each round
  optimizer: adamw
  learning_rate: 1e-2
  weight_penalty: {smoke: 0.1, laptop: 0.35, paper: 0.05}
  schedule: one_cycle
  batch_size: {smoke: 32, laptop: 128, paper: 128}
  epochs: {smoke: 1, laptop: 1, paper: 5}
  min_steps: {smoke: 0, laptop: 100, paper: 100}
fine_tune_matching: {small: true, large: false}  # also fine-tune one of surrogates that has an output for each class
fine_tuning:  # for each of surrogates in each round
  optimizer: adam
  learning_rate: 3e-4
  schedule: one_cycle
  batch_size: {small: 64, large: 16}
  epochs: {smoke: 1, laptop: 1, paper: 3}
