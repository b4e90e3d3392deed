# The method as the paper describes it.
name: paper
batch_size: 64
epochs: 100  # in each round, at paper scale
jacobian_sign: 1
clip_new_images: true
relabel: false  # true: query the whole training set again in each round
warm_start: true  # C&W and EAD start each search step from the previous step's last iterate
eps: {fmnist: 0.15, cifar10: 0.05}
fgsm_eps: {fmnist: 0.15, cifar10: 0.05}
step_size: {fmnist: 0.015, cifar10: 0.005}
random_start: {fmnist: 0.15, cifar10: 0.03137254901960784}  # 8/255
