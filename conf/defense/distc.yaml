name: distc
module: distc
title: DistC
paper: Kou et al., 2020
mechanisms: [random input transformation, architecture change]
reported_on: [fmnist, cifar10]

copies: {smoke: 4, laptop: 8, paper: {fmnist: 50, cifar10: 100}}  # random transforms per query

sampling:
  # Each transform downscales to a size in this range, and pads to the original size at a random offset.
  # The small CNN is trained without augmentation, and loses half its CIFAR-10 accuracy at the paper's sizes.
  smallest_side: {fmnist: 22, cifar10: {smoke: 26, laptop: 26, paper: 19}}
  largest_side: {fmnist: 28, cifar10: {smoke: 32, laptop: 32, paper: 25}}
  reference_side: {fmnist: 28, cifar10: 32}  # the range is scaled by image size / reference_side
  canvas: 0  # padding value
  kernel_width: 0.05  # bandwidth (standard deviation) of the Gaussian kernel density estimate
  bins: 100

training:
  hidden_nodes: 10
  hidden_bins: 10
  images: {smoke: 384, laptop: 2000, paper: {fmnist: 1000, cifar10: 10000}}
  copies: {smoke: 4, laptop: 8, paper: {fmnist: 100, cifar10: 50}}
  recipe:
    optimizer: adam
    learning_rate: 0.1
    schedule: {smoke: one_cycle, laptop: one_cycle, paper: constant}
    batch_size: {smoke: 64, laptop: 16, paper: 16}
    epochs: {smoke: 20, laptop: 10, paper: {fmnist: 10, cifar10: 50}}
