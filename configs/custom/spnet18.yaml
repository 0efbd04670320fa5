# For your own data: set data.name and data.root. See docs/own-data.md.
model:
  name: spnet18
  pretrained: timm/resnet18.tv_in1k
train:
  steps: 4000
  batch_size: 8
  crop_size: 320
  optimizer: adamw
  learning_rate: 2e-4
  gate_rate: 10
  weight_decay: 0.01
  warmup_steps: 50
  class_weights: balanced
  checkpoint_every: 250
  eval_every: 1000
eval:
  window: 480
