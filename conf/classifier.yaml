# The undefended classifier, and every classifier that a defense trains.
classifier:
  network: {smoke: small, laptop: small, paper: {fmnist: vgg16, cifar10: resnet56}}
  width: {smoke: 8, laptop: {fmnist: 16, cifar10: 24}, paper: null}  # of the small network's first layer
  recipe:
    optimizer: adam
    learning_rate: {smoke: 6e-3, laptop: {fmnist: 3e-3, cifar10: 5e-3}, paper: {fmnist: 1e-4, cifar10: 1e-3}}
    schedule: {smoke: one_cycle, laptop: one_cycle, paper: {fmnist: constant, cifar10: drops}}
    # [epoch, learning rate]: the learning rate after that zero-based epoch.
    drops: "${oc.create:{smoke: [], laptop: [],
      paper: {fmnist: [], cifar10: [[80, 1e-4], [120, 1e-5], [160, 1e-6], [180, 5e-7]]}}}"
    batch_size: {smoke: 64, laptop: 128, paper: {fmnist: 64, cifar10: 32}}
    epochs: {smoke: 2, laptop: {fmnist: 2, cifar10: 3}, paper: {fmnist: 100, cifar10: 200}}
    min_steps: {smoke: 30, laptop: 560, paper: 0}  # epochs is raised to reach this many steps
    weight_penalty: {smoke: 0, laptop: 0, paper: {fmnist: 5e-4, cifar10: 1e-4}}
    penalise_dense: {fmnist: true, cifar10: false}
    flip: {smoke: false, laptop: false, paper: {fmnist: false, cifar10: true}}
    shift: {smoke: 0, laptop: 0, paper: {fmnist: 0, cifar10: 3}}  # pixels
