"""Hard-label attacks that query the defense on perturbations of the attacked image."""
