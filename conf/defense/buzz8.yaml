name: buzz8
module: buzz
title: BUZz-8
paper: Nguyen et al., 2019
mechanisms: [multiple models, fixed input transformation, adversarial detection]
reported_on: [fmnist, cifar10]

members: [0, 1, 2, 3, 4, 5, 6, 7]  # indices into sizes
sizes: "${oc.create:{
  smoke: {fmnist: [28, 30, 32, 34, 36, 38, 40, 42], cifar10: [28, 24, 25, 26, 27, 29, 30, 35]},
  laptop: {fmnist: [28, 30, 32, 34, 36, 38, 40, 42], cifar10: [28, 24, 25, 26, 27, 29, 30, 35]},
  paper: [32, 40, 48, 64, 72, 80, 96, 104]}}"
reference_side: {fmnist: 28, cifar10: 32}  # sizes are scaled by image size / reference_side
secret: {fmnist: affine, cifar10: offset}
affine_std: 0.1  # affine: standard deviation of the normal entries of A and B
offset_share: 0.35  # offset: A is the identity, and this fraction of B's entries is uniform in [-0.5, 0.5]
