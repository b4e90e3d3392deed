# Log to Weights & Biases files in the output directory, without network access.
mode: offline
project: blackbox-audit
entity: null
