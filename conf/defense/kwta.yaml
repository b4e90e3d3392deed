name: kwta
module: kwta
title: k-WTA
paper: Xiao et al., 2020
mechanisms: [network retraining, architecture change]
reported_on: [fmnist, cifar10]

gamma: 0.1  # fraction of a layer's activations that is kept, rounded to 0.001
first_gamma: 0.2  # gamma at the start of training

# Without fine-tuning, gamma decreases linearly between these fractions of the training steps.
fall_from: 0.5
fall_until: 0.8

fine_tuning:
  smoke: null
  laptop: null
  paper:
    step: 0.005  # decrement of gamma
    epochs_per_step: 2
    recipe:
      optimizer: sgd
      learning_rate: 1e-3
      momentum: 0.9
      batch_size: 256
      epochs: 40
      weight_penalty: ${classifier.recipe.weight_penalty}
      penalise_dense: ${classifier.recipe.penalise_dense}
      flip: ${classifier.recipe.flip}
      shift: ${classifier.recipe.shift}
