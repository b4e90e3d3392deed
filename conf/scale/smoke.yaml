# A smoke test that takes seconds. Its results are not meaningful.
name: smoke
train_images: 2048
test_images: 200
