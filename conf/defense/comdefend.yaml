name: comdefend
module: comdefend
title: ComDefend
paper: Jia et al., 2019
mechanisms: [fixed input transformation]
reported_on: [fmnist, cifar10]

networks:
  # Channel counts of ComCNN's hidden layers.
  encoder: "${oc.create:{smoke: [8], laptop: [16, 32, 16],
    paper: {fmnist: [32, 64, 128, 256, 128, 64, 64, 32], cifar10: [16, 32, 64, 128, 256, 128, 64, 32]}}}"
  bits: {fmnist: 4, cifar10: 12}  # code length per pixel
  # Channel counts of RecCNN's hidden layers.
  decoder: "${oc.create:{smoke: [8], laptop: [16, 32, 16],
    paper: {fmnist: [32, 64, 128, 256, 128, 64, 64, 32], cifar10: [32, 64, 128, 256, 128, 64, 32, 16]}}}"
  gain: {smoke: 20, laptop: 20, paper: 1}  # scales ComCNN's logits, which a short training leaves below the noise

training:
  noise: 20
  code_penalty: 1e-4
  images: {smoke: 512, laptop: 12800, paper: null}  # null: all
  patch: 32  # larger images are randomly cropped to this size
  recipe:
    optimizer: adam
    learning_rate: {smoke: 2e-2, laptop: 4e-3, paper: 1e-3}
    schedule: {smoke: one_cycle, laptop: one_cycle, paper: exponential}
    final_share: 0.1  # final learning rate of the exponential schedule, as a fraction of the initial one
    batch_size: {smoke: 8, laptop: 16, paper: 50}
    epochs: {smoke: 1, laptop: 1, paper: 30}
    min_steps: {smoke: 64, laptop: 800, paper: 0}

test_noise: 1
binarise: {fmnist: false, cifar10: true}  # threshold the code of a query at 0.5
