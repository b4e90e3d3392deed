name: custom
family: null  # selects the per-dataset defaults; null: fmnist for grayscale images, cifar10 for RGB
root: ???  # a directory with train/<class>/ and test/<class>/ (or val/<class>/), or an .npz file
split: test  # validation: evaluate on images held out from the training set, for tuning
image_size: null  # an integer or [height, width]: resize the shorter side, then center-crop
