name: fd
module: fd
title: FD
paper: Liu et al., 2019
mechanisms: [fixed input transformation]
reported_on: [fmnist, cifar10]

# Quantization steps, in gray levels. The sources disagree, and we could not confirm that the paper used these.
high_step: 70
low_step: 40
low_frequencies: 4  # low_step applies to this many rows and columns of each 8x8 block of DCT coefficients
compared_steps: [[70, 40], [80, 80], [30, 20], [30, 25]]  # [high, low] pairs whose clean accuracy is in the diagnostics
