name: ecoc
module: ecoc
title: ECOC
paper: Verma and Swami, 2019
mechanisms: [multiple models, network retraining, architecture change]
reported_on: [fmnist, cifar10]

bits: 32  # codeword length; doubled until it is at least the number of classes
members: 4  # networks, each of which predicts bits / members bits
code_seed: 59  # shuffles the Hadamard matrix; 59 gives the authors' code

network:  # null: each member is the vanilla architecture, with an output for each bit
  smoke: null
  laptop: null
  paper:
    trunk: "${oc.create:{fmnist: [32, 32, 32], cifar10: [32, 64, 128]}}"  # channels
    head: {fmnist: 4, cifar10: 16}
    batch_norm: {fmnist: false, cifar10: true}
    # Training augmentation:
    noise: {fmnist: 0.3, cifar10: 0.032}
    augment: {fmnist: false, cifar10: true}  # randomly shift, rotate and flip each image
    shift: 4  # pixels
    degrees: 15
    blend: {fmnist: 0.3, cifar10: 0.032}  # interpolation weight of another image, which is randomly shifted and rotated
    blend_degrees: 180

recipe:
  smoke: ${classifier.recipe}
  laptop: ${classifier.recipe}
  paper:
    optimizer: adam
    learning_rate: {fmnist: 3e-4, cifar10: 2e-4}
    batch_size: {fmnist: 150, cifar10: 200}
    epochs: {fmnist: 150, cifar10: 400}
