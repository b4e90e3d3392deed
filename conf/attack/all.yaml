name: all
suite: paper  # the paper's six attacks, plus transfer with adversary=strong; or standard
methods: null  # null: the attacks of the suite
modes: [untargeted, targeted]
examples: null  # an .npz file of your own adversarial examples, scored as the attack "user"

# FGSM, IFGSM, PGD and MIM
images: {smoke: 16, laptop: {small: 500, large: 100}, paper: 1000}  # also for the standard suite and the controls
steps: 10
step_size: null  # null: protocol.step_size, scaled with eps; 2.5 * eps / steps for L2
random_start: null  # null: protocol.random_start, scaled with eps
decay: 1.0

# C&W and EAD
search:
  images: {smoke: 4, laptop: 32, paper: 1000}
  search_steps: {smoke: 5, laptop: 9, paper: 9}
  # On grayscale images, 60 steps of 0.05 reach the same distance as 200 of 0.01. Color images need the smaller step.
  steps: {smoke: 4, laptop: {fmnist: 60, cifar10: 200}, paper: 1000}
  step_size: {smoke: 0.01, laptop: {fmnist: 0.05, cifar10: 0.01}, paper: 0.01}
  initial_constant: {smoke: 0.1, laptop: 1e-3, paper: 1e-3}
  confidence: 0.0
  beta: 0.01
  warm_start: ${protocol.warm_start}

# transfer, guided and RayS
transfer_steps: {smoke: 3, laptop: {small: 16, large: 10}, paper: 100}
queries: null  # query budget per image; null: guided_queries or rays_queries
guided_queries: {smoke: 40, laptop: 1000, paper: 10000}
rays_queries: {smoke: 40, laptop: 1000, paper: 10000}
