# Algorithm 1 of the paper: query the labels, train the synthetic model, apply Jacobian augmentation, and repeat.
name: adaptive
images: {smoke: 128, laptop: {small: 5000, large: 400}, paper: {fmnist: 60000, cifar10: 50000}}  # pool size
data_fraction: 1.0  # fraction of the pool available to the attacker
rounds: 4
jacobian_step: 0.1  # the paper's lambda
jacobian_sign: ${protocol.jacobian_sign}
clip_new_images: ${protocol.clip_new_images}
relabel: ${protocol.relabel}
width: {smoke: 8, laptop: 48, paper: 64}  # of the synthetic model's first layer
recipe:  # for each round
  optimizer: adam
  learning_rate: {smoke: 3e-3, laptop: 2e-3, paper: 1e-4}
  schedule: {smoke: constant, laptop: one_cycle, paper: constant}
  batch_size: ${protocol.batch_size}
  epochs: {smoke: 1, laptop: 1, paper: "${protocol.epochs}"}
  min_steps: {smoke: 0, laptop: 300, paper: 0}
  weight_penalty: {smoke: 0, laptop: 4e-4, paper: 0}  # improves transferability after a short training
  penalise_dense: {smoke: false, laptop: true, paper: false}
