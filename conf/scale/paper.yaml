# The paper's networks, training and counts. Requires a GPU.
name: paper
train_images: null
test_images: null
