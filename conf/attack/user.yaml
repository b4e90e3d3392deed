# Score only the adversarial examples in attack.examples.
defaults:
  - all
  - _self_

name: user
methods: []
examples: ???
