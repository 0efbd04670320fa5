# A narrow SPNet-18 on generated shapes: no download, and about a minute on two cores.
model:
  name: spnet18
  width: 16
data:
  name: shapes
augment:
  scale: [0.8, 1.25]
train:
  steps: 500
  batch_size: 8
  crop_size: 128
  optimizer: adamw
  learning_rate: 3e-3
  head_rate: 1
  weight_decay: 0.01
  warmup_steps: 20
  checkpoint_every: 100
  eval_every: 250
eval:
  flip: true
