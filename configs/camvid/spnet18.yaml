# The short recipe: under ten minutes on two cores.
model:
  name: spnet18
  pretrained: timm/resnet18.tv_in1k
data:
  name: camvid
train:
  steps: 1000
  batch_size: 4
  crop_size: 240
  optimizer: adamw
  learning_rate: 2e-4
  gate_rate: 10
  weight_decay: 0.01
  warmup_steps: 50
  class_weights: balanced
  checkpoint_every: 250
