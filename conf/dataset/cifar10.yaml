name: cifar10
family: cifar10
root: data  # a torchvision root; missing files are downloaded into it
split: test  # validation: evaluate on images held out from the training set, for tuning
image_size: null  # an integer or [height, width]: resize the shorter side, then center-crop
