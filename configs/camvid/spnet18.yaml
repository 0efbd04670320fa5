# The short recipe: about twelve minutes on two cores.
model:
  name: spnet18
  pretrained: timm/resnet18.tv_in1k
data:
  name: camvid
augment:
  scale: [0.75, 1.5]
train:
  steps: 1000
  batch_size: 4
  crop_size: 240
  optimizer: adamw
  learning_rate: 3e-4
  gate_rate: 10
  weight_decay: 0.01
  warmup_steps: 50
  class_weights: balanced
  average_decay: 0.98
  checkpoint_every: 250
eval:
  flip: true
