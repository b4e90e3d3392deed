name: adp
module: adp
title: ADP
paper: Pang et al., 2019
mechanisms: [multiple models, network retraining]
reported_on: [fmnist, cifar10]

members: 3
alpha: 2  # weight of the entropy of the members' mean probabilities
beta: 0.5  # weight of the log-determinant diversity term
ridge: 1e-6  # added to the diagonal of the Gram matrix

recipe:
  smoke: ${classifier.recipe}
  laptop: ${classifier.recipe}
  paper:
    optimizer: adam
    learning_rate: 1e-3
    schedule: drops
    drops: "${oc.create:{fmnist: [[50, 1e-4], [75, 1e-5]], cifar10: [[100, 1e-4], [150, 1e-5]]}}"
    batch_size: 64
    epochs: {fmnist: 100, cifar10: 200}
    weight_penalty: ${classifier.recipe.weight_penalty}
    penalise_dense: ${classifier.recipe.penalise_dense}
    flip: ${classifier.recipe.flip}
    shift: ${classifier.recipe.shift}
