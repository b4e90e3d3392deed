# No queries: the synthetic model is trained on the training set's true labels.
name: pure
images: {smoke: 1024, laptop: 60000, paper: {fmnist: 60000, cifar10: 50000}}
data_fraction: 1.0
width: {smoke: 8, laptop: 48, paper: 64}  # of the synthetic model's first layer
recipe:
  optimizer: adam
  learning_rate: {smoke: 3e-3, laptop: 2e-3, paper: 1e-4}
  schedule: {smoke: constant, laptop: one_cycle, paper: constant}
  batch_size: ${protocol.batch_size}
  epochs: {smoke: 2, laptop: 1, paper: {fmnist: 100, cifar10: 300}}
  min_steps: {smoke: 0, laptop: 600, paper: 0}
  weight_penalty: {smoke: 0, laptop: 4e-4, paper: 0}  # improves transferability after a short training
  penalise_dense: {smoke: false, laptop: true, paper: false}
