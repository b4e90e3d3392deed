name: bart
module: bart
title: BaRT-${.groups}
paper: Raff et al., 2019
mechanisms: [random input transformation]
reported_on: [fmnist, cifar10]

groups: 4  # transform groups per query: at most 10 for RGB images and 8 for grayscale
training_groups: 5  # maximum transform groups per training image
