name: custom
module: custom
title: ${.name}  # under the default name, the name of the function or class
paper: null
mechanisms: []
reported_on: [fmnist, cifar10]

function: ???  # FILE.py:NAME or package.module:NAME
arguments: {}  # its keyword arguments: +defense.arguments.threshold=0.9
identity: null  # a version string; without one, the defense's cache entries are deleted when the run succeeds
baseline: null  # the undefended model, in the format of `function`
batch_size: null  # the maximum number of images per call; null: a limit of 2**19 pixel values
max_retries: 8  # retries of a call after a transient error, with exponential backoff (about two minutes in total)
reset: null  # a function without arguments that clears a stateful defense, in the format of `function`
