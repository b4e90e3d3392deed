# The first 12,000 training and 2,000 test images of Fashion-MNIST, which ship in the package.
name: fmnist_sample
family: fmnist
root: null
split: test  # validation: evaluate on images held out from the training set, for tuning
image_size: null  # an integer or [height, width]: resize the shorter side, then center-crop
