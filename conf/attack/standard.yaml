# The default suite: transfer, guided, and the gray-box and white-box references, all untargeted.
# See docs/standard-attack.md.
defaults:
  - all
  - _self_

name: standard
suite: standard
