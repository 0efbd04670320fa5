# DPN at a quarter of the width, from scratch: all four stages in about five minutes on two cores.
model:
  name: dpn
  width: 16
  fc_width: 64
  refiner:
    stride: 2
data:
  name: camvid
augment:
  scale: [0.75, 1.5]
train:
  steps: 1600
  batch_size: 4
  crop_size: 160
  optimizer: adamw
  learning_rate: 5e-4
  head_rate: 4
  penalty_rate: 1000
  weight_decay: 0.01
  warmup_steps: 20
  class_weights: balanced
  stages:
    unary: {share: 0.75}
    triple: {share: 0.05}
    context: {share: 0.1}
    joint: {share: 0.1, rate: 0.2}
